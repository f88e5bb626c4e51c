"""A pass of inductor's, after which layers that read one input quantise it once.

Only there is that safe: in a functional graph, nothing can change the input between the layers.
"""

from functools import cache
from math import prod
from operator import getitem
from typing import Any

import torch
from torch import Tensor

import ltbind
from ltbind.torch import _operators
from ltbind.torch._formats import FORMATS

MARK = " shared"  # after a format: x is quantised, and `input_scale` is for its rows
_FEW_ROWS = 24  # up to here, a layer quantises while its product starts


def _quantized(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    values, scale = ltbind.quantize(x, FORMATS[format].dtype, mode="vector")
    return values.view(torch.int8), scale


def _fake(x: Tensor, format: str) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


_operator = _operators.define(
    "quantize_rows(Tensor x, str format) -> (Tensor, Tensor)", _quantized, _fake
)


@cache
def register() -> None:
    from torch._inductor import pattern_matcher  # slow, so it waits for the first trace
    from torch._inductor.fx_passes.post_grad import pass_patterns

    pattern = pattern_matcher.CallFunctionVarArgs(torch.ops.ltbind.linear.default)
    pattern_matcher.register_graph_pattern(pattern, pass_dict=pass_patterns[0])(_share)


def _share(match: Any, x: Any, *others: Any) -> None:
    graph, format, like = match.graph, others[4], x.meta["val"]
    layers = [
        node
        for node in x.users
        if node.target is match.output_node().target
        and (node.args[0], *node.args[4:6]) == (x, None, format)  # no calibrated scale
    ]
    rows = prod(like.shape[:-1])
    is_few = isinstance(rows, int) and rows <= _FEW_ROWS  # a symbol would get a guard
    if len(layers) < 2 or is_few or FORMATS[format].input_mode != "vector":
        return
    with graph.inserting_before(min(layers)):
        both = graph.call_function(_operator, (x, format))
        values, scale = (graph.call_function(getitem, (both, i)) for i in range(2))
    with like.fake_mode:
        values.meta["val"], scale.meta["val"] = both.meta["val"] = _fake(like, format)
    for node in layers:
        node.update_arg(0, values)
        node.update_arg(4, scale)
        node.update_arg(5, format + MARK)
        node.meta.pop("eager_input_vals", None)  # the former arguments' strides
