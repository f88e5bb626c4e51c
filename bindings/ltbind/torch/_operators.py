"""Registers torch's operators, and goes around them where nothing watches, which saves time.

An operator takes and gives FP8 values as int8, since torch's checks cannot compare FP8 tensors.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("ltbind", "DEF")


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def checked(*inputs: Any) -> Any:
        inductor = sys.modules.get("torch._inductor.virtualized")  # slow to import
        if inductor and inductor.V.aot_compilation is True:  # it would pass wrong dtypes
            raise RuntimeError("AOTInductor needs torch 2.13 or later for a converted model")
        return fake(*inputs)

    name = _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    is_old = torch.__version__ < "2.13"
    torch.library.register_fake(f"ltbind::{name}", checked if is_old else fake, lib=_LIBRARY)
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
