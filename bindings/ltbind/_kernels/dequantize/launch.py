"""Plans dequantize.cu and dequantize_micro.cu."""

from ltbind._formats.elements import NARROW, Element
from ltbind._formats.encodings import Encodings
from ltbind._formats.scalings import SQUARES, STRIPS, TENSOR, VECTOR
from ltbind._kernels.epilogue import code_of
from ltbind._kernels.factor import Factor
from ltbind._kernels.scales import scale_layout
from ltbind._runtime.arrays.views import View, ceil_div, round_up
from ltbind._runtime.jit.launch import Defines, Kernel
from ltbind._runtime.jit.parameters import parameters_of
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.walk import WARP_SIZE

ENCODINGS = Encodings(NARROW, (TENSOR, VECTOR, STRIPS, SQUARES), has_microscaled=True)
K_MULTIPLE = 16  # k is contiguous, has a multiple of so many bytes, and is aligned to as many

_ROW_MULTIPLE = 8  # of the result, which spares the library's route another copy


def add_dequantize(builder: Builder, factor: Factor, dtype: Element) -> View:
    """The values `[batch, rows, k]` times all their scales, in scratch memory.

    The result's rows are padded with zeros, and it has one batch if all batches are the same.
    """
    batch, rows, k = factor.shape
    if not any(view.steps[0] for view in (factor.stored, *factor.scales)):
        batch = 1
    padded_rows = round_up(rows, _ROW_MULTIPLE)
    target = builder.scratch(dtype, (batch, padded_rows, k))
    if padded_rows > rows:
        elementwise.fill(builder, target.narrow(1, rows, padded_rows - rows))
    dequantize_into(builder, target, factor)
    return target


def dequantize_into(builder: Builder, target: View, factor: Factor) -> None:
    """For as many batches as `target` has. Its matrices are dense, and may have more rows.

    It has 16 bits or is float32. The microscale need not have blocks for the padding of k.
    """
    assert ENCODINGS.takes(factor.encoding)
    values, microscale, coarse = factor.stored, factor.microscale, factor.coarse
    scale = coarse.scale
    batch = target.shape[0]
    _, rows, k = factor.shape
    if microscale and not microscale.size:  # there is only padding
        elementwise.fill(builder, target.corner((batch, rows, k)))
        return
    batch_stride, row_stride, _ = values.steps
    name = "dequantize_micro" if microscale else "dequantize"
    file = f"_kernels/dequantize/{name}.cu"
    sizes = parameters_of(file, name).enumerators
    stretches = ceil_div(k, sizes["STRETCH"])
    warps = batch * rows * stretches
    blocks = ceil_div(warps * WARP_SIZE, sizes["THREADS"])
    defines: Defines = {
        "VALUE_CODE": factor.encoding.element.code,
        "SCALE_CODE": code_of(scale),
        "TARGET_CODE": target.dtype.code,
    }
    arrays = {"values": values, "scales": scale, "target": target}
    constants = {
        "target_batch_stride": target.strides[0],
        "value_batch_stride": batch_stride,
        "value_row_stride": row_stride,
        "scale_layout": scale_layout(scale, coarse.mode),
        "rows": rows,
        "k": k,
        "stretches": stretches,
        "warps": warps,
    }
    if microscale:
        defines["MICROSCALE_CODE"] = factor.mode.element.code
        arrays["microscales"] = microscale
        constants["micro_layout"] = scale_layout(microscale, factor.mode)
        constants["micro_blocks"] = microscale.shape[-1]
    else:
        defines["BLOCK_WIDTH"] = factor.mode.block.k
    kernel = Kernel(builder.device, file, name, defines)
    builder.add(kernel.step(blocks, sizes["THREADS"], arrays, constants))
