"""What a case works with: seeded data, calls that are written down, and a comparison."""

from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ltbind._api.scales import SLOTS, ScaleSet
from ltbind._formats import elements
from ltbind._formats.scalings import MODES
from ltbind._runtime.arrays.foreign import Resident
from ltbind._runtime.arrays.kind import Operand
from ltbind._runtime.arrays.numpy import STAGED
from ltbind._runtime.device import context, memory

Array = NDArray[Any]


class Wrong(Exception):
    """A result is not what float64 gives."""


class Trial:
    """One run of a case. Its data depends on the case's name alone."""

    def __init__(self, name: str) -> None:
        self.random = np.random.default_rng([*name.encode()])
        self.calls: list[str] = []

    def whole(self, dtype: str, *shape: int) -> Array:
        """-1, 0 and 1, whose sums are exact in any order."""
        values: Array = self.random.integers(-1, 2, shape)
        if dtype.startswith("complex"):
            values = values + 1j * self.random.integers(-1, 2, shape)
        return cast(values, dtype)

    def size(self, multiple: int, plus: int = 0) -> int:
        return multiple * int(self.random.integers(1, 5)) + plus

    def call(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """NumPy arrays reach the GPU with their strides and offsets, as a GPU array's would."""
        self.calls.append(_describe_call(function, args, kwargs))
        uploads = _Uploads()
        loaded_args = [uploads.load(x) for x in args]
        loaded_kwargs = {name: uploads.load(x) for name, x in kwargs.items()}
        result = function(*loaded_args, **loaded_kwargs)
        uploads.read_back()  # what was written; any other change fails too
        return kwargs.get("out", result)

    def compare(self, result: Array, expected: Array, slack: float = 0) -> None:
        """Each element must be within one rounding to the result's type, plus `slack`."""
        if result.shape != expected.shape:
            raise Wrong(f"the result has shape {result.shape}, not {expected.shape}")
        rounding = 0 if result.dtype.kind == "i" else float(ml_dtypes.finfo(result.dtype).eps) / 2
        found = wide(result)
        with np.errstate(invalid="ignore"):
            is_close = np.abs(found - expected) <= rounding * np.abs(expected) + slack
        both_are_nan = np.isnan(expected) & np.isnan(found)
        wrong = ~(is_close | both_are_nan)
        if wrong.any():
            first = tuple(map(int, np.argwhere(wrong)[0]))
            raise Wrong(
                f"{wrong.sum():,} of {wrong.size:,} elements are wrong. The one at {list(first)} "
                f"is {found[first]:.10g}, and should be {expected[first]:.10g}"
            )


Case = Callable[[Trial], None]


class _Upload(NamedTuple):
    base: Array  # the array that owns the memory on the host
    block: memory.Allocation


class _Uploads:
    """The arrays of one call on the GPU. Views of one array share memory there too."""

    def __init__(self) -> None:
        self._by_base: dict[int, _Upload] = {}

    def load(self, x: Any) -> Any:
        """An argument with its arrays on the GPU."""
        if isinstance(x, ScaleSet):
            return x.replace(**{slot: self.load(getattr(x, slot)) for slot in SLOTS})
        if isinstance(x, tuple):  # NVFP4's pair of scales
            return tuple(map(self.load, x))
        if not isinstance(x, np.ndarray):
            return x
        base: Any = x if x.base is None else x.base
        block = self._block_of(base)
        dtype = elements.parse(x.dtype, "dtype")
        strides = tuple(stride // dtype.size for stride in x.strides)
        address = block.address + x.ctypes.data - base.ctypes.data
        return Resident(Operand(dtype, x.shape, strides, None), address, block, STAGED)

    def read_back(self) -> None:
        for base, block in self._by_base.values():
            flat = base.ravel("K").view(np.uint8)
            flat[:] = memory.download(block.address, base.nbytes, 0)

    def _block_of(self, base: Array) -> memory.Allocation:
        if id(base) not in self._by_base:
            block = memory.Allocation(context.state.device(), base.nbytes)
            memory.upload(block.address, base, 0)
            self._by_base[id(base)] = _Upload(base, block)
        return self._by_base[id(base)].block


def cast(values: Any, dtype: str) -> Array:
    return np.array(values).astype(elements.parse(dtype, "dtype").numpy())


def wide(x: Array) -> Array:
    return x.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def _describe_call(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str:
    name = getattr(function, "__name__", "layer")
    if "sparse" in function.__module__:
        name = f"sparse.{name}"
    words = [_describe(x) for x in args]
    words += [f"{key}={_describe(x)}" for key, x in kwargs.items()]
    return f"{name}({', '.join(words)})"


def _describe(x: Any) -> str:
    if isinstance(x, ScaleSet):
        fields = (
            f"{name}={_describe(value)}" for name, value in vars(x).items() if value is not None
        )
        return f"ScaleSet({', '.join(fields)})"
    if isinstance(x, tuple):
        return f"({', '.join(map(_describe, x))})"
    if not isinstance(x, np.ndarray):
        return repr(x)
    if x.flags.c_contiguous:
        return f"<{x.dtype}{list(x.shape)}>"
    strides = [stride // x.itemsize for stride in x.strides]
    return f"<{x.dtype}{list(x.shape)} strides {strides}>"


def draw_scale(trial: Trial, values: Array, mode: str) -> tuple[Array, Array]:
    """A scale of powers of two for `values[rows, k]`, and the values times it."""
    rows, k = values.shape[-2:]
    height = MODES[mode].block.rows or rows
    width = MODES[mode].block.k or k
    scale = 2.0 ** trial.random.integers(-1, 2, MODES[mode].shape((rows, k)))
    spread = scale.repeat(height, 0).repeat(width, 1)[:rows, :k]
    if "128" not in mode:
        scale = scale.ravel()
    return scale.astype(np.float32), values * spread
