"""The route through cuBLASLt's kernels for MXFP8 and NVFP4. routes/cublaslt/ plans the calls."""

from functools import partial

from ltbind import lt
from ltbind._binding.library.features import FEATURES
from ltbind._binding.library.loading import dotted
from ltbind._binding.library.type_rules import BLACKWELL
from ltbind._formats.elements import E2M1, E5M2, FP8
from ltbind._formats.encodings import Encoding
from ltbind._formats.scalings import MX, NV
from ltbind._product import inputs
from ltbind._product.flatten import flatten
from ltbind._product.parts import PartSize, in_parts, part_length
from ltbind._product.product import Product
from ltbind._product.route import Declined, Platform, Reason, Route
from ltbind._product.routes.block_scaled import self_check
from ltbind._product.routes.cublaslt import microscaled, pieces
from ltbind._product.routes.cublaslt.algorithms import NoAlgorithm
from ltbind._product.routes.cublaslt.lower import add_calls
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan.builder import Builder

_LONGEST_LINE = 1 << 25  # elements, so that the fewest rows of a part stay within a call's span
_MOST_PADDING = 64  # elements, of any axis


class BlockScaled(Route[Product]):
    """For MXFP8 by MXFP8, and NVFP4 by NVFP4."""

    def obstacle(self, product: Product, platform: Platform, /) -> Reason | None:
        if reason := lack_of_kernels(product.a.multiplied_as, product.b.encoding, platform):
            return reason
        if product.options.batch_invariant:
            why = "cuBLASLt's kernels for these formats are not known to be batch-invariant"
            return Reason(why, "Drop batch_invariant")
        if not 0 < product.k <= _LONGEST_LINE:
            why = f"cuBLASLt gets these formats for k from 2 to 2^25, and k={product.k}"
            return Reason(why, "Use another k")
        return None

    def title(self, product: Product, /) -> str:
        return f"cuBLASLt's {microscaled.title(product.b.mode)} product"

    def plan(self, builder: Builder, product: Product, /) -> None:
        mode, platform = product.b.mode, Platform(builder.device.capability, lt.library)
        product = flatten(builder, inputs.converted(builder, product), fold=product.shares_b)
        size = _part_size(product)
        if doubt := self_check.doubt(builder, mode, is_batch=size.batches > 1):
            raise Declined(doubt)
        try:
            in_parts(builder, product, size, partial(add_calls, builder, platform), what="one call")
        except NoAlgorithm as error:
            why = f"cuBLASLt has no algorithm for this {microscaled.title(mode)} product"
            cure = "Try a larger workspace_limit"
            raise Declined(Reason(error.fault.cited(why) if error.fault else why, cure)) from error


def lack_of_kernels(a: Encoding, b: Encoding, platform: Platform) -> Reason | None:
    """Why this GPU and release do not multiply operands in these encodings."""
    name = _format_of(a)
    if name is None or name != _format_of(b):
        why = "of the microscaled formats, cuBLASLt has only MXFP8 by MXFP8 and NVFP4 by NVFP4"
        return Reason(why, "Use one of those")
    if a.element is b.element is E5M2:
        return Reason("cuBLASLt does not multiply e5m2 by e5m2", "Make one operand e4m3")
    gpu, title = dotted(platform.capability), name.upper()
    if platform.capability < BLACKWELL:
        why = f"cuBLASLt's {title} needs compute capability 10.0, and this GPU has {gpu}"
        return Reason(why, "Use a Blackwell GPU")
    feature = FEATURES["cublaslt"][name]
    if not (platform.has(name) and feature.runs_on(platform.capability, platform.version)):
        why = f"cuBLASLt {dotted(platform.version)} has no {title} for compute capability {gpu}"
        return Reason(why, "Install 12.8.4 or later")
    return None


def _format_of(encoding: Encoding) -> str | None:
    """The name of the library's feature for it."""
    finest = encoding.scalings[:1]
    if finest == (MX,) and encoding.element in FP8:
        return "mxfp8"
    return "nvfp4" if finest == (NV,) and encoding.element is E2M1 else None


def _part_size(product: Product) -> PartSize:
    """What one call can take of a flat product. Tiled scales cannot be split later."""
    a, b = product.a, product.b
    results = [view for view in (product.d, product.c) if view]
    most = pieces.SPAN_LIMIT // 2  # elements, which leaves room for padding
    of_b = max(_line_of(b.stored) * b.packing, product.k)
    columns = part_length(product.n, min(most // of_b, _LONGEST_LINE))
    of_a = max(_line_of(a.stored) * a.packing, product.k, columns, *map(_line_of, results))
    rows = part_length(product.m, most // of_a)

    # NVIDIA does not say where the scales of an operand lie if the batches share it.
    is_shared = not (a.stored.strides[0] and b.stored.strides[0])
    if is_shared or (rows, columns) != (product.m, product.n):
        return PartSize(1, rows, columns)
    spacings = [view.steps[0] for view in results] + [x.stored.steps[0] * x.packing for x in (a, b)]
    m, n, k = (size + _MOST_PADDING for size in (rows, columns, product.k))
    copies = (m * k, n * k, m * n)
    batches = min(most // max(*spacings, *copies), pieces.BATCH_LIMIT, product.batch)
    return PartSize(max(batches, 1), rows, columns)


def _line_of(view: View) -> int:
    """The elements from one row to the next."""
    return view.steps[1]
