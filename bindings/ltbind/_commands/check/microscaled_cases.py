"""The cases of MXFP8, MXFP4 and NVFP4, and those of cuBLASLt's faults with them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ltbind._api.linear import Linear
from ltbind._api.matmul import matmul
from ltbind._api.scales import ScaleSet
from ltbind._commands.check.trial import Array, Case, Trial, cast, wide
from ltbind._formats.activations import FORWARD
from ltbind._formats.elements import E2M1, E5M2
from ltbind._formats.encodings import MXFP4, MXFP8, NVFP4, Encoding
from ltbind._formats.scalings import MX, NV
from ltbind._product.routes.cublaslt.microscaled import packed
from ltbind._product.search.reference import GELU_ERROR, activate
from ltbind._runtime.plan import arguments

_FORMATS = {"mxfp8": MXFP8, "mxfp4": MXFP4, "nvfp4": NVFP4}
_NVFP4_BLOCKS = Encoding(E2M1, (NV,))  # without the float32
_WHOLE_SCALE = 0.5  # NVFP4's float32


class _Operand(NamedTuple):
    """`[..., rows, k]`, as it is stored and as the numbers that it stands for."""

    stored: Array
    blocks: Array  # the bits of their scales
    whole: Array | None
    numbers: Array

    def scale(self, *, transposed: bool = False) -> Any:
        blocks = self.blocks.mT if transposed else self.blocks
        return blocks if self.whole is None else (blocks, self.whole)


def _draw(trial: Trial, encoding: Encoding, *shape: int) -> _Operand:
    """-1, 0 and 1, with scales of 1, 2 and 4."""
    mode, values = encoding.scalings[0], trial.whole("float32", *shape)
    values[..., -1] = 1  # so that no sum is right without its last term
    if encoding.element is E2M1:
        codes = (np.abs(values) * E2M1.one).astype(np.uint8) | (values < 0) * np.uint8(8)
        stored = packed(codes)
    else:
        stored = cast(values, encoding.element.name)
    exponents = trial.random.integers(3, size=mode.shape(shape))
    blocks = (mode.element.one + (exponents << mode.element.mantissa_bits)).astype(np.uint8)
    numbers = wide(values) * 2.0 ** exponents.repeat(mode.block.k, -1)[..., : shape[-1]]
    if encoding != NVFP4:
        return _Operand(stored, blocks, None, numbers)
    return _Operand(stored, blocks, np.array(_WHOLE_SCALE, np.float32), numbers * _WHOLE_SCALE)


def _product(
    trial: Trial,
    encoding: Encoding,
    *,
    m: int = 169,
    n: int = 328,
    k: int = 416,
    batch: tuple[int, ...] = (),
    out_dtype: str = "bfloat16",
    of_x: Encoding | None = None,
    has_terms: bool = False,
    is_in_place: bool = False,
    **options: Any,
) -> None:
    """`matmul` of two operands in this format, unless x has its own.

    `has_terms` adds c and a bias. A product that `is_in_place` adds to its result.
    """
    x, w = _draw(trial, of_x or encoding, *batch, m, k), _draw(trial, encoding, *batch, n, k)
    mode = encoding.scalings[0].name
    scales = ScaleSet(x.scale(), w.scale(transposed=True), a_mode=mode, b_mode=mode)
    expected = options.get("alpha", 1) * (x.numbers @ w.numbers.mT)
    if has_terms:
        c, bias = trial.whole(out_dtype, *expected.shape), trial.whole(out_dtype, n)
        options |= {"c": c, "beta": -3, "bias": bias}
        expected = expected - 3 * wide(c) + wide(bias)
    elif is_in_place:
        options["c"] = options["out"] = trial.whole(out_dtype, *expected.shape)
        expected = expected + wide(options["c"])
    activation = options.get("activation")
    expected = activate(expected, arguments.activation(activation, FORWARD))
    result = trial.call(
        matmul, x.stored, w.stored.mT, scales=scales, out_dtype=out_dtype, **options
    )
    trial.compare(result, expected, GELU_ERROR if activation == "gelu" else 0)


def _layer(trial: Trial, encoding: Encoding, *, m: int, is_weight_only: bool) -> None:
    """x is a multiple of 6, so that its quantised values are exact in each format."""
    n, k, mode = 328, 416, encoding.scalings[0]
    w, bias = _draw(trial, encoding, n, k), trial.whole("bfloat16", n)
    x = cast(6 * trial.whole("float32", m, k), "bfloat16")
    is_calibrated = mode is NV and not is_weight_only
    layer = trial.call(
        Linear,
        w.stored,
        bias,
        weight_scale=w.scale(),
        weight_mode=mode.name,
        input_dtype="bfloat16" if is_weight_only else encoding.element.name,
        input_scale=np.ones((), np.float32) if is_calibrated else None,
    )
    trial.compare(trial.call(layer, x), wide(x) @ w.numbers.T + wide(bias))


def _changing_alpha(trial: Trial) -> None:
    """Each call's alpha is written on the device just before the library reads it."""
    for alpha in (1, -2, 4, 0.5):
        _product(trial, NVFP4, m=16, n=128, k=128, alpha=alpha)


def _after_tensor_scales(trial: Trial) -> None:
    """The heuristic has just answered for the like product without MXFP8's scales."""
    x, w = trial.whole("e4m3", 1024, 512), trial.whole("e4m3", 384, 512)
    one = np.ones((), np.float32)
    trial.compare(trial.call(matmul, x, w.T, scales=ScaleSet(one, one)), wide(x) @ wide(w).T)
    _product(trial, MXFP8, m=1024, n=384, k=512)


def microscaled_cases() -> Iterator[tuple[str, Case]]:
    """On Blackwell, those of MXFP8 and NVFP4 with a quantised x are cuBLASLt's own products."""
    for name, encoding in _FORMATS.items():
        product = partial(_product, encoding=encoding)
        yield f"{name}/plain", product
        yield f"{name}/epilogue", partial(product, has_terms=True, alpha=2)
        yield (
            f"{name}/relu",
            partial(product, has_terms=True, out_dtype="float16", activation="relu"),
        )
        yield f"{name}/gelu", partial(product, has_terms=True, activation="gelu", alpha=1 / 32)
        yield f"{name}/in-place", partial(product, is_in_place=True)
        yield f"{name}/odd", partial(product, m=3, n=131, k=202, out_dtype="float32")
        yield f"{name}/batches", partial(product, m=40, batch=(3,))
        for m in (1, 40, 300):
            layer = partial(_layer, encoding=encoding, m=m)
            yield f"{name}/linear/{m}", partial(layer, is_weight_only=False)
            yield f"{name}/weight-only/{m}", partial(layer, is_weight_only=True)
    yield "mxfp8/e5m2", partial(_product, encoding=MXFP8, of_x=Encoding.of(E5M2, MX))
    yield "nvfp4/blocks-only", partial(_product, encoding=_NVFP4_BLOCKS, has_terms=True)
    yield "nvfp4/tuned", partial(_product, encoding=NVFP4, m=16, k=4096, tune=True)


# By the name of the row.
MICROSCALED_FAULTS: dict[str, Case] = {
    "early-scalars": _changing_alpha,
    "mxfp8-heuristic": _after_tensor_scales,
    "nvfp4-rows": partial(_product, encoding=NVFP4, m=256, n=1000, k=1536),
    "nvfp4-stages": partial(_product, encoding=NVFP4, m=512, n=1024, k=3072),
}
