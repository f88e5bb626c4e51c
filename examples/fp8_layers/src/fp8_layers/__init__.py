"""An FP8 linear layer on any array that ltbind takes."""

from typing import Any, TypeVar

import ltbind

__all__ = ["linear", "quantize_weight", "scale_mode"]

Array = TypeVar("Array")

_DTYPE = "float8_e4m3fn"


def scale_mode() -> str:
    """The finest scales that the installed cuBLASLt applies by itself. Starts no CUDA context."""
    library = ltbind.probe()["libraries"]["cublasLt"]
    if not library["found"] or not library["features"]["fp8"]:
        raise RuntimeError(
            "fp8_layers needs a cuBLASLt with FP8. `ltbind probe` shows what is here."
        )
    return "vector" if library["features"]["vector_scales"] else "tensor"


def quantize_weight(weight: Array, mode: str) -> tuple[Array, Array]:
    """The FP8 values and the scale of `weight[out, in]`."""
    return ltbind.quantize(weight, _DTYPE, mode=mode)


def linear(x: Any, weight: Any, scale: Any, bias: Any, mode: str) -> Any:
    """`x @ (weight * scale).T + bias` in the dtype of `x`, which is quantised on the way.

    It keeps no state: ltbind caches a plan for each shape.
    """
    values, x_scale = ltbind.quantize(x, _DTYPE, mode=mode)
    scales = ltbind.ScaleSet(a=x_scale, b=scale, a_mode=mode, b_mode=mode)
    return ltbind.matmul(values, weight.T, bias=bias, scales=scales, out_dtype=x.dtype)
