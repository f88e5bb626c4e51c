"""The element types, under every name that an array library or a person gives them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ltbind._binding.library.errors import nearest


@dataclass(frozen=True, eq=False, repr=False)
class Element:
    """An element type. `code` is its cudaDataType, which our kernels use too."""

    name: str
    bits: int
    code: int
    exponent_bits: int = 0  # of each part, for a complex type; 0 for an integer
    parts: int = 1
    largest: float | None = None  # for a type that values are quantised to

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def size(self) -> int:
        """In bytes. A narrower type has none: it is packed, and only a `Factor` knows of it."""
        assert self.bits % 8 == 0, f"{self} is not a whole number of bytes"
        return self.bits // 8

    @property
    def is_complex(self) -> bool:
        return self.parts == 2

    @property
    def is_real(self) -> bool:
        """Whether this is a floating-point type with one part."""
        return self.exponent_bits > 0 and self.parts == 1

    @property
    def mantissa_bits(self) -> int:
        return max(self.bits // self.parts - 1 - self.exponent_bits, 0)

    @property
    def one(self) -> int:
        """The bits of the number 1."""
        if not self.exponent_bits:
            return 1
        return ((1 << self.exponent_bits - 1) - 1) << self.mantissa_bits

    @property
    def accumulator(self) -> "Element":
        """The type in which cuBLASLt adds products of this one, and takes alpha and beta."""
        if self is I8:
            return I32
        return self if self is F64 or self.is_complex else F32

    def holds(self, other: "Element") -> bool:
        """Whether every value of `other` is a value of this type."""
        return self is other or (
            self.is_real
            and other.is_real
            and self.exponent_bits >= other.exponent_bits
            and self.mantissa_bits >= other.mantissa_bits
        )

    def decode(self, data: "np.ndarray[Any, Any]") -> "np.ndarray[Any, Any]":
        """The bytes of elements of this type, as float64 or complex128."""
        return data.view(self.numpy()).astype(np.complex128 if self.is_complex else np.float64)

    def numpy(self) -> "np.dtype[Any]":
        if self not in (BF16, *FP8, E8M0):
            return np.dtype(self.name)
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.name))
        return dtype


F16 = Element("float16", bits=16, code=2, exponent_bits=5)
BF16 = Element("bfloat16", bits=16, code=14, exponent_bits=8)
F32 = Element("float32", bits=32, code=0, exponent_bits=8)
F64 = Element("float64", bits=64, code=1, exponent_bits=11)
C64 = Element("complex64", bits=64, code=4, exponent_bits=8, parts=2)
C128 = Element("complex128", bits=128, code=5, exponent_bits=11, parts=2)
E4M3 = Element("float8_e4m3fn", bits=8, code=28, exponent_bits=4, largest=448)
E5M2 = Element("float8_e5m2", bits=8, code=29, exponent_bits=5, largest=57344)
E8M0 = Element("float8_e8m0fnu", bits=8, code=30, exponent_bits=8)  # scales: no sign, no mantissa
E2M1 = Element("float4_e2m1fn", bits=4, code=33, exponent_bits=2, largest=6)
E2M1_PAIRS = Element("float4_e2m1fn_x2", bits=8, code=8)  # torch's name for its bytes
I8 = Element("int8", bits=8, code=3, largest=127)
U8 = Element("uint8", bits=8, code=8)
I32 = Element("int32", bits=32, code=10)
I64 = Element("int64", bits=64, code=24)

FP8 = (E4M3, E5M2)
NARROW = (E4M3, E5M2, I8)
QUANTISED = (*NARROW, E2M1)
FLOATS = (F16, BF16, F32, F64)
OPERANDS = (*FLOATS, *NARROW, C64, C128)
SCALES = (F32, BF16, F16, E8M0)

BY_NAME = {t.name: t for t in (*FLOATS, *NARROW, C64, C128, U8, I32, I64, E8M0, E2M1_PAIRS)}
_TYPED = {
    **BY_NAME,
    **dict.fromkeys(("fp16", "f16", "half"), F16),
    "bf16": BF16,
    **dict.fromkeys(("fp32", "f32", "single"), F32),
    **dict.fromkeys(("fp64", "f64", "double"), F64),
    **dict.fromkeys(("e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn"), E4M3),
    **dict.fromkeys(("e5m2", "fp8_e5m2"), E5M2),
}
_OF_E2M1 = ("e2m1", "e2m1fn", "fp4", "fp4_e2m1", E2M1.name, E2M1_PAIRS.name)
_FORMATS = {"mxfp8": ("e4m3", "1x32"), "mxfp4": ("e2m1", "1x32"), "nvfp4": ("e2m1", "1x16")}


def parse(dtype: object, what: str) -> Element:
    """The type that a string or a NumPy, torch, CuPy, JAX or ml_dtypes object names."""
    if isinstance(dtype, Element):
        return dtype
    if isinstance(dtype, str):
        name = dtype.strip().lower().rpartition(".")[2]
        if name in ("fp8", "float8"):
            raise TypeError(f"{what} is {dtype!r}, but there are two: say 'e4m3' or 'e5m2'")
        if name in _TYPED:
            return _TYPED[name]
        if name in _FORMATS:
            own, mode = _FORMATS[name]
            raise TypeError(f"{what} is {dtype!r}, which is the dtype {own!r} in the mode {mode!r}")
        if name in _OF_E2M1:
            raise TypeError(f"{what} is {dtype!r}, which only operands are quantised to")
        raise TypeError(
            f"{what} is {dtype!r}, which names no supported dtype."
            f"{nearest(name, _TYPED)} Supported: {listed(BY_NAME.values())}."
        )
    if type(dtype).__module__ == "torch":
        name = str(dtype).removeprefix("torch.")
    elif isinstance(dtype, np.dtype | type):
        name = str(np.dtype(dtype))  # a foreign byte order prints as '>f4', and is refused
    else:
        raise TypeError(f"{what} must be a dtype or the name of one, not {dtype!r}")
    if name == E2M1.name:
        raise TypeError(
            f"{what} is {name}, with a byte for each value. Pack its bits into uint8, two values "
            "to a byte, the even one low."
        )
    if name not in BY_NAME:
        raise TypeError(
            f"{what} is {name}, which is not supported. Supported: {listed(BY_NAME.values())}."
        )
    return BY_NAME[name]


def parse_quantised(dtype: object, what: str) -> Element:
    """Like `parse`, where e2m1 may be named too, although no array has that dtype."""
    name = getattr(dtype, "__name__", str(dtype))
    return E2M1 if name.strip().lower().rpartition(".")[2] in _OF_E2M1 else parse(dtype, what)


def listed(dtypes: Any) -> str:
    return ", ".join(map(str, dtypes))
