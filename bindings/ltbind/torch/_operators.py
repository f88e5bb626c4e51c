"""Registers torch's operators, and goes around them where nothing watches, which saves time.

An operator takes and gives FP8 values as int8, since torch's checks cannot compare FP8 tensors.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("ltbind", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ltbind::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.ltbind, name).default


def differentiate(
    operator: Any, run: Callable[..., Any], save: Callable[..., None], backward: Callable[..., Any]
) -> Any:
    """Give the operator its gradient. Returns the same as a plain function, for eager calls."""
    torch.library.register_autograd(operator, backward, setup_context=save, lib=_LIBRARY)

    def forward(ctx: Any, *inputs: Any) -> Any:  # `setup_context` would cost 40 us
        save(ctx, inputs, output := run(*inputs))
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type("LtbindLinear", (torch.autograd.Function,), methods)
    return function.apply


def is_watched(x: Tensor) -> bool:
    """Whether a compiler, a tracer or a mode must see the call as an operator."""
    return bool(
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or x.is_meta
    )
