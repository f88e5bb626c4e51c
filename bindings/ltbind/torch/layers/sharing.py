"""A pass of inductor's, after which layers that read one input quantise it once.

Only there is that safe: in a functional graph, nothing can change the input between the layers.
"""

from functools import cache
from math import prod
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ltbind
from ltbind.torch import ops
from ltbind.torch._formats import FORMATS

_FEW_ROWS = 24  # up to here, the start of the product hides most of the quantising


def _quantize_rows(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    values, row_scales = ltbind.quantize(x, FORMATS[format].dtype, mode="vector")
    return values.view(torch.int8), row_scales


def linear_of_rows(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_scale: Tensor,
    row_scales: Tensor | None,
    format: str,
    dtype: torch.dtype,
) -> Tensor:
    """A layer's product with the values and scales that `_quantize_rows` gave."""
    layer_format = FORMATS[format]
    quantized_dtype = layer_format.dtype
    return ltbind.linear(
        x.view(quantized_dtype),
        weight if weight.dtype is quantized_dtype else weight.view(quantized_dtype),
        bias,
        weight_scale=weight_scale,
        weight_mode=layer_format.weight_mode,
        input_dtype=quantized_dtype,
        input_mode="vector",
        input_scale=row_scales,
        out_dtype=dtype,
    )


@cache
def _register() -> None:
    from torch._inductor import pattern_matcher  # slow, so it waits for the first trace
    from torch._inductor.fx_passes.post_grad import pass_patterns

    pattern = pattern_matcher.CallFunctionVarArgs(ops.linear)
    pattern_matcher.register_graph_pattern(pattern, pass_dict=pass_patterns[0])(_share)


class _LinearNode(NamedTuple):
    """The arguments of `ops.linear` in a graph, where a tensor is a node."""

    x: Any
    weight: Any
    bias: Any
    weight_scale: Any
    input_scale: Any
    format: str
    dtype: torch.dtype


def _share(match: Any, *arguments: Any) -> None:
    """If other layers quantise this layer's input just as it does, quantise it once for all."""
    call, graph = _LinearNode(*arguments), match.graph
    example = call.x.meta["val"]
    layers = [node for node in call.x.users if _quantizes_alike(node, call)]
    rows = prod(example.shape[:-1])
    is_few = isinstance(rows, int) and rows <= _FEW_ROWS  # a symbol would get a guard
    if len(layers) < 2 or is_few or FORMATS[call.format].input_mode != "vector":
        return
    with graph.inserting_before(min(layers)):
        quantized = graph.call_function(ops.quantize_rows, (call.x, call.format))
        values = graph.call_function(getitem, (quantized, 0))
        row_scales = graph.call_function(getitem, (quantized, 1))
    with example.fake_mode:
        quantized.meta["val"] = ops.quantize_rows(example, call.format)
    values.meta["val"], row_scales.meta["val"] = quantized.meta["val"]
    for node in layers:
        _replace(node, values, row_scales)


def _quantizes_alike(node: Any, call: _LinearNode) -> bool:
    """Whether the node is a layer with the call's input and format, and no calibrated scale."""
    if node.target is not ops.linear:
        return False
    other = _LinearNode(*node.args)
    return other.x is call.x and other.format == call.format and other.input_scale is None


def _replace(node: Any, values: Any, row_scales: Any) -> None:
    """Put `ops.linear_of_rows` in the place of a node of `ops.linear`."""
    graph, call = node.graph, _LinearNode(*node.args)
    arguments = (
        values,
        call.weight,
        call.bias,
        call.weight_scale,
        row_scales,
        call.format,
        call.dtype,
    )
    with graph.inserting_before(node):
        new = graph.call_function(ops.linear_of_rows, arguments)
    new.meta.update(node.meta)
    new.meta.pop("eager_input_vals", None)  # the former arguments' strides
    node.replace_all_uses_with(new)
    graph.erase_node(node)


ops.implement(ops.quantize_rows, _quantize_rows)
ops.implement(ops.linear_of_rows, linear_of_rows)
ops.on_trace.append(_register)
