"""The scalings that cuBLASLt has, and how a descriptor selects them."""

from ltbind import lt
from ltbind._binding.library.errors import UnsupportedError
from ltbind._binding.library.loading import dotted
from ltbind._formats.scalings import MX, NV, SQUARES, STRIPS, TENSOR, VECTOR, Scaling

# Members of `lt.MatmulMatrixScale`.
ENUMERATORS = {
    TENSOR: "SCALAR_32F",
    VECTOR: "OUTER_VEC_32F",
    STRIPS: "VEC128_32F",
    SQUARES: "BLK128x128_32F",
    MX: "VEC32_UE8M0",
    NV: "VEC16_UE4M3",
}


def attribute(mode: Scaling, operand: str) -> dict[str, int]:
    """What selects the mode for the C library's "a" or "b", as a keyword of `MatmulDesc`."""
    if mode not in ENUMERATORS:
        raise UnsupportedError(f"cuBLASLt has no {mode!r} scales.")
    if lt.library.has(f"CUBLASLT_MATMUL_MATRIX_SCALE_{ENUMERATORS[mode]}"):
        return {f"{operand}_scale_mode": lt.MatmulMatrixScale[ENUMERATORS[mode]]}
    if mode is TENSOR:
        return {}
    first = "12.8" if mode.is_micro else "12.9"
    raise UnsupportedError(
        f"cuBLASLt {dotted(lt.library.version)} has no {mode!r} scales. They came in {first}."
    )
