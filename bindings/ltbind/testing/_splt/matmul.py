"""cusparseLtMatmul and its search: D = activation(alpha op(A) op(B) + beta C + bias)."""

import numpy as np

from ltbind.testing._driver.streams import cuStreamSynchronize, submit_for_library
from ltbind.testing._gpu import Gpu, Refusal, require
from ltbind.testing._memory import POISON, Array, read, view
from ltbind.testing._numbers import F32, I8, STORAGE, gelu, narrow, widen
from ltbind.testing._splt.compression import Structured
from ltbind.testing._splt.descriptors import CONFIGS, Matmul, Matrix
from ltbind.testing._splt.library import EXECUTION_FAILED, INTERNAL_ERROR, INVALID_VALUE, find
from ltbind.testing._splt.plans import Plan

_FASTEST = CONFIGS - 2


def cusparseLtMatmul(gpu: Gpu, handle: int, plan_address: int, *args: int) -> None:
    alpha, a, b, beta, c, d, workspace, streams, stream_count = args
    plan = find(gpu, Plan, plan_address)
    desc, needed = plan.desc(gpu), plan.workspace(gpu)
    structured = Structured.of_product(gpu, handle, desc)
    ma, mb, mc, md = desc.operands(gpu)
    require(alpha and a and b and beta and c and d and (workspace or not needed), INVALID_VALUE)
    require(not any(address % 16 for address in (a, b, c, d)), INVALID_VALUE)
    require(stream_count >= 0 and (streams or not stream_count), INVALID_VALUE)
    host_alpha = None if desc.alpha_vector else np.float32(read(alpha, "f"))
    host_beta = None if desc.beta_vector else np.float32(read(beta, "f"))

    def work() -> None:
        view(workspace, "u1", [needed]).fill(POISON)
        if ma.structured:
            left, right = structured.expand(a), widen(mb.stored(b, not desc.op_b), mb.dtype)
        else:
            left, right = widen(ma.stored(a, bool(desc.op_a)), ma.dtype), structured.expand(b)
        with np.errstate(all="ignore"):
            result = (right.astype("f8") @ left.astype("f8").swapaxes(1, 2)).swapaxes(1, 2)
            result = result.astype("f4") * (
                _per_row(md, alpha) if host_alpha is None else host_alpha
            )
            if host_beta != 0:
                factor = _per_row(md, beta) if host_beta is None else host_beta
                result = result + factor * widen(mc.stored(c), mc.dtype).astype("f4")
            md.stored(d)[...] = narrow(_epilogue(desc, ma, md, result), md.dtype)

    slowness = 1 + abs(plan.selection(gpu).config - _FASTEST) / 4
    cost_ms = slowness * md.batch * md.rows * md.cols * ma.shape_after(desc.op_a)[1] / 6e11
    submit_for_library(gpu, _first(streams, stream_count), work, cost_ms, EXECUTION_FAILED)


def _first(streams: int, count: int) -> int:
    return int(read(streams, "P")) if count else 0


def _per_row(d: Matrix, address: int, dtype: int = F32, batch_stride: int = 0) -> Array:
    return widen(view(address, STORAGE[dtype], (d.batch, d.rows, 1), (batch_stride, 1, 0)), dtype)


def _epilogue(desc: Matmul, a: Matrix, d: Matrix, result: Array) -> Array:
    if desc.bias:
        result = result + _per_row(
            d, desc.bias, F32 if a.dtype == I8 else d.dtype, desc.bias_stride
        )
    if desc.gelu:
        return gelu(result) * np.float32(desc.gelu_scaling)
    if desc.relu:
        return np.where(result > desc.relu_threshold, np.minimum(result, desc.relu_bound), 0)
    return result


def cusparseLtMatmulSearch(gpu: Gpu, handle: int, plan_address: int, *args: int) -> None:
    # More than one run, so that D accumulates when it is also C, as it does on a GPU.
    for _ in range(2):
        cusparseLtMatmul(gpu, handle, plan_address, *args)
    try:
        cuStreamSynchronize(gpu, _first(*args[-2:]))
    except Refusal:
        raise Refusal(INTERNAL_ERROR) from None
    find(gpu, Plan, plan_address).selection(gpu).config = _FASTEST
