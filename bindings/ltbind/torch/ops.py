"""The schemas and fakes of `torch.ops.ltbind`. Their implementations are in layers/.

Exported programs name these, so a schema never changes. An operator takes and gives FP8 and e2m1
values as int8, since torch's checks cannot compare FP8 tensors. One whose name starts with `nvfp4`
is the operator without that word, with each weight's global scale after the other arguments.
"""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ltbind.torch._formats import FORMATS, count_blocks

ROWS = 16  # in training, the library contracts multiples of this

# Stored AOTInductor packages may call `linear` for `linear_of_rows`, with this after the format.
STORED_SUFFIX = " shared"

_LIBRARY = torch.library.Library("ltbind", "DEF")

# Called when a tracer meets `linear`, for work that is too slow for every import.
on_trace: list[Callable[[], None]] = []

# Set by `warm_up`: the device that meta tensors stand for. They then go the way of real ones.
rehearsed_device: ContextVar[torch.device | None] = ContextVar("rehearsed_device", default=None)
_implementations: dict[Any, Callable[..., Any]] = {}  # by operator

# Looking each of these up in torch would take a call 0.1 us.
_is_compiling, _is_tracing = torch.compiler.is_compiling, torch._C._is_tracing
_count_modes = torch._C._len_torch_dispatch_stack


def implement(operator: Any, run: Callable[..., Any]) -> None:
    _implementations[operator] = run
    _LIBRARY.impl(operator, run, "CompositeExplicitAutograd")


def differentiate(
    operator: Any, run: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Any:
    """Give the operator its gradient. Returns the same as a plain function, for eager calls."""
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)

    def forward(ctx: Any, *inputs: Any) -> Any:  # `setup_context` would cost 40 us
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("LtbindLinear", (torch.autograd.Function,), methods)
    return function.apply


def is_watched(x: Tensor) -> bool:
    """Whether a compiler, a tracer or a mode must see the call as an operator.

    Other calls go around the operator, which saves the time of torch's dispatcher.
    """
    return bool(
        _is_compiling()
        or type(x) is not Tensor
        or _count_modes()
        or _is_tracing()
        or (x.is_meta and not rehearsed_device.get())
    )


def device_meant(x: Tensor) -> torch.device | None:
    """Where x lies, or what it stands for. None for any other tensor on the meta device."""
    if not x.is_meta:
        return x.device
    return None if _is_compiling() else rehearsed_device.get()


def _define(schema: str, fake: Callable[..., Any]) -> Any:
    """Declare an operator. `fake` gives tracers the shapes of its results."""

    def rehearsed_or_fake(*inputs: Any) -> Any:
        run = _implementations[operator] if rehearsed_device.get() else fake
        return run(*inputs)

    def fake_that_refuses_aot_inductor(*inputs: Any) -> Any:
        inductor = sys.modules.get("torch._inductor.virtualized")  # slow to import
        if inductor and inductor.V.aot_compilation is True:  # it would pass wrong dtypes
            raise RuntimeError("AOTInductor needs torch 2.13 or later for a converted model")
        return rehearsed_or_fake(*inputs)

    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    registered = fake_that_refuses_aot_inductor if torch.__version__ < "2.13" else rehearsed_or_fake
    torch.library.register_fake(f"ltbind::{name}", registered, lib=_LIBRARY)
    operator = getattr(torch.ops.ltbind, name).default
    return operator


def _check_width(x: Tensor, weight: Tensor, format: str) -> None:
    shape = FORMATS[format].weight_shape(weight.shape)
    torch._check(x.shape[-1] == shape[-1], lambda: f"{x.shape} does not fit {torch.Size(shape)}")


def _fake_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor,
    input_scale: Tensor | None,
    format: str,
    dtype: torch.dtype,
    global_scale: Tensor | None = None,
) -> Tensor:
    if type(x) is not Tensor:  # a trace's, and not just one on the meta device
        for prepare in on_trace:
            prepare()
    _check_width(x, weight, format.removesuffix(STORED_SUFFIX))
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


linear = _define(
    "linear(Tensor x, Tensor weight, Tensor? bias, Tensor weight_scale, Tensor? input_scale, "
    "str format, ScalarType dtype) -> Tensor",
    _fake_linear,
)
nvfp4_linear = _define(
    "nvfp4_linear(Tensor x, Tensor weight, Tensor? bias, Tensor weight_scale, Tensor? input_scale, "
    "str format, ScalarType dtype, Tensor global_scale) -> Tensor",
    _fake_linear,
)


def _fake_quantize_rows(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


quantize_rows = _define(
    "quantize_rows(Tensor x, str format) -> (Tensor, Tensor)", _fake_quantize_rows
)


def _fake_linear_of_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor,
    row_scales: Tensor,
    format: str,
    dtype: torch.dtype,
) -> Tensor:
    _check_width(x, weight, format)
    return x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=dtype)


# As `linear`, for the values and scales that `quantize_rows` gave.
linear_of_rows = _define(
    "linear_of_rows(Tensor x, Tensor weight, Tensor? bias, Tensor weight_scale, "
    "Tensor row_scales, str format, ScalarType dtype) -> Tensor",
    _fake_linear_of_rows,
)


def _fake_grouped_linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    offsets: Tensor,
    format: str,
    dtype: torch.dtype,
    global_scale: Tensor | None = None,
) -> Tensor:
    return x.new_empty((x.shape[0], weight.shape[1]), dtype=dtype)


grouped_linear = _define(
    "grouped_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor offsets, str format, "
    "ScalarType dtype) -> Tensor",
    _fake_grouped_linear,
)
nvfp4_grouped_linear = _define(
    "nvfp4_grouped_linear(Tensor x, Tensor weight, Tensor weight_scale, Tensor offsets, "
    "str format, ScalarType dtype, Tensor global_scale) -> Tensor",
    _fake_grouped_linear,
)


def _fake_grouped_gradient(
    dy: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    offsets: Tensor,
    format: str,
    global_scale: Tensor | None = None,
) -> Tensor:
    *_, k = FORMATS[format].weight_shape(weight.shape)
    return dy.new_empty((dy.shape[0], k))


grouped_gradient = _define(
    "grouped_gradient(Tensor dy, Tensor weight, Tensor weight_scale, Tensor offsets, str format) "
    "-> Tensor",
    _fake_grouped_gradient,
)
nvfp4_grouped_gradient = _define(
    "nvfp4_grouped_gradient(Tensor dy, Tensor weight, Tensor weight_scale, Tensor offsets, "
    "str format, Tensor global_scale) -> Tensor",
    _fake_grouped_gradient,
)


def _fake_mixture(
    x: Tensor,
    experts: Tensor,
    shares: Tensor,
    up: Tensor,
    up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    activation: str,
    format: str,
    dtype: torch.dtype,
    up_global_scale: Tensor | None = None,
    down_global_scale: Tensor | None = None,
) -> Tensor:
    _check_width(x, up, format)
    return x.new_empty((*x.shape[:-1], down.shape[1]), dtype=dtype)


mixture = _define(
    "mixture(Tensor x, Tensor experts, Tensor shares, Tensor up, Tensor up_scale, Tensor down, "
    "Tensor down_scale, str activation, str format, ScalarType dtype) -> Tensor",
    _fake_mixture,
)
nvfp4_mixture = _define(
    "nvfp4_mixture(Tensor x, Tensor experts, Tensor shares, Tensor up, Tensor up_scale, "
    "Tensor down, Tensor down_scale, str activation, str format, ScalarType dtype, "
    "Tensor up_global_scale, Tensor down_global_scale) -> Tensor",
    _fake_mixture,
)


def nothing_saved(like: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scale that `training_linear` gives where no gradient is wanted."""
    return like.new_empty(0, dtype=torch.int8), like.new_empty(0)


def _fake_training_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    format: str,
    dtype: torch.dtype,
    for_dx: bool,
    for_dw: bool,
) -> tuple[Tensor, ...]:
    """The result, then the values and scale of x (for dw), and those of the weight (for dx)."""
    _check_width(x, weight, format)
    n, k = weight.shape
    layer_format = FORMATS[format]
    padded_rows = (x.numel() // k + ROWS - 1) // ROWS * ROWS
    y = x.new_empty((*x.shape[:-1], n), dtype=dtype)
    saved_x = (
        _fake_saved(x, padded_rows, k, layer_format.input_mode) if for_dw else nothing_saved(x)
    )
    saved_weight = (
        _fake_saved(x, n, k, layer_format.weight_mode) if for_dx else nothing_saved(weight)
    )
    return y, *saved_x, *saved_weight


def _fake_saved(like: Tensor, rows: int, k: int, mode: Any) -> tuple[Tensor, Tensor]:
    """The values and scale of a matrix that is quantised to contract its rows, strides too."""
    down, across = count_blocks(rows), count_blocks(k)
    shapes = {"tensor": (), "vector": (k,), "1x128": (down, k), "128x128": (across, down)}
    scale = like.new_empty(shapes[mode], dtype=torch.float32)
    if mode == "128x128":
        scale = scale.T
    return like.new_empty((k, rows), dtype=torch.int8).T, scale


training_linear = _define(
    "training_linear(Tensor x, Tensor weight, Tensor? bias, str format, ScalarType dtype, "
    "bool for_dx, bool for_dw) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _fake_training_linear,
)


def empty_gradients(
    dy: Tensor, saved: list[Tensor], format: str, x_dtype: torch.dtype, weight_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """dx and dw. One whose other factor was not saved has no elements."""
    x, _, weight, _ = saved
    *leading, n = dy.shape
    dx_shape = (*leading, weight.shape[1]) if weight.ndim == 2 else (0,)
    dw_shape = (n, x.shape[1]) if x.ndim == 2 else (0,)
    return dy.new_empty(dx_shape, dtype=x_dtype), dy.new_empty(dw_shape, dtype=weight_dtype)


training_gradients = _define(
    "training_gradients(Tensor dy, Tensor[] saved, str format, ScalarType x_dtype, "
    "ScalarType weight_dtype) -> (Tensor, Tensor)",
    empty_gradients,
)
