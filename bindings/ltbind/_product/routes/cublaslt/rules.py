"""What cuBLASLt can do by itself. Where these tables miss a case, the library's refusal decides."""

from ltbind._binding.library import faults, type_rules
from ltbind._binding.library.type_rules import FP8_CAPABILITY, FP8_MULTIPLE, HOPPER, INT8_MULTIPLE
from ltbind._formats.activations import GELU, RELU
from ltbind._formats.elements import BF16, E2M1, F16, F32, F64, FP8, I8, I32, OPERANDS, Element
from ltbind._formats.encodings import Encodings
from ltbind._formats.scalings import FLOAT_MODES, TENSORS, VECTOR
from ltbind._kernels.multiplication import INT8_SUM_LIMIT
from ltbind._product.fitting import Needs
from ltbind._product.product import Product
from ltbind._product.route import Platform
from ltbind._product.routes.cublaslt import microscaled
from ltbind._product.routes.cublaslt.pieces import BATCH_LIMIT, is_huge
from ltbind._product.rules import OWN_EPILOGUE, ROW_BIAS, Rule, first
from ltbind._runtime.arrays.matrices import matrix_of
from ltbind._runtime.arrays.views import FULL_ALIGNMENT

_SIZE_LIMIT = (1 << 31) - 4096  # sizes are padded, and kernels count in 32 bits

# What scaling.py can lay out for the library. Operands with other scales are widened, unless they
# come by routes/block_scaled/.
ENCODINGS = Encodings(OPERANDS, tuple(FLOAT_MODES.values()))
_SCALED = (*FP8, E2M1)  # the operands that the library takes scales for


def has_fine_scales(product: Product, platform: Platform) -> bool:
    """Whether the library takes vector and block scales for these operands."""
    return product.dtype in FP8 and platform.capability == HOPPER and platform.version >= (12, 9)


def is_aligned(product: Product) -> bool:
    """Whether all is aligned to 16 bytes, which the library's newest kernels need."""
    for view in (product.a.stored, product.b.stored, product.d, product.c):
        if view is None:
            continue
        matrix = matrix_of(view)
        if matrix is None or matrix.alignment < FULL_ALIGNMENT:
            return False
    if product.bias and product.bias.alignment < FULL_ALIGNMENT:
        return False
    return product.n % 8 == 0 and product.k % 8 == 0


def will_be_aligned(product: Product) -> bool:
    """Whether the library will see it aligned, after any copies."""
    return product.b.is_microscaled or needs(product) is not ANY or is_aligned(product)


def result_dtypes(product: Product) -> tuple[str, ...]:
    """The names of the types in which the library can give this product."""
    if product.dtype is E2M1:
        return F16.name, BF16.name, F32.name
    return type_rules.results(product.a.dtype.name, product.b.dtype.name)


def sums_dtype(product: Product) -> Element:
    """The type in which the library adds the products."""
    return F16 if product.has_float16_sums else product.dtype.accumulator


def c_dtype(product: Product) -> Element:
    """The type of c that the library takes. Beside an FP8 result it has 16 bits."""
    if product.d.dtype not in FP8:
        return product.d.dtype
    term = product.c or product.bias
    return F16 if term and term.dtype is F16 else BF16


def bias_dtype(product: Product) -> Element:
    """The type of bias that the library takes."""
    if product.dtype in _SCALED:
        return F16 if c_dtype(product) is F16 else BF16
    return product.d.dtype


def _takes_batch_bias(product: Product) -> bool:
    """Whether it is of a kind that the library was seen to get right with a stride for the bias."""
    if product.b.is_microscaled:
        return False
    uses_tensor_cores = product.dtype.size <= 2 or product.options.tf32
    is_vector = min(product.m, product.n) == 1
    is_of_such_types = uses_tensor_cores and product.d.dtype not in FP8
    return is_of_such_types and not is_vector and will_be_aligned(product)


# The operands are converted to a wider type first.
WIDEN = (
    Rule(
        lambda p, _: p.is_weight_only,
        "cuBLASLt does not multiply {p.dtype} by {p.b.dtype}",
        "Quantise x too",
    ),
    Rule(
        lambda p, _: p.dtype is I8 and p.d.dtype is not I32 and p.k >= INT8_SUM_LIMIT,
        "int32 sums can overflow from k=131072 on, and k={p.k}",
        "Split k",
    ),
    Rule(
        lambda p, on: p.dtype in FP8 and on.capability < FP8_CAPABILITY,
        "FP8 products need compute capability 8.9, and this GPU has {gpu}",
        "Use 16-bit operands",
    ),
    Rule(
        lambda p, _: p.dtype in FP8,
        "cuBLASLt {release} has no FP8 kernels for {gpu}",
        "Install 12.1.3 or later",
        fault=faults.ADA_FP8,
    ),
    Rule(
        lambda p, _: p.dtype in FP8 and not result_dtypes(p),
        "cuBLASLt does not multiply e5m2 by e5m2",
        "Make one operand e4m3",
    ),
    Rule(
        lambda p, on: p.has_blocks and not has_fine_scales(p, on),
        "block scales need FP8 operands, compute capability 9.0 and cuBLASLt 12.9, "
        "and these are {p.dtype}, {gpu} and {release}",
        "Use tensor or vector scales",
    ),
    Rule(
        lambda p, _: not (ENCODINGS.takes(p.a.multiplied_as) and ENCODINGS.takes(p.b.encoding)),
        "cuBLASLt does not multiply {p.a.multiplied_as} by {p.b.encoding}",
        "Use another mode",
    ),
    Rule(
        lambda p, _: p.has_blocks and p.batch > 1,
        "cuBLASLt takes block scales for one matrix only, and there are {p.batch}",
        "Multiply each batch by itself",
    ),
)

_WIDE_D_SCALE = Rule(
    lambda p, _: (p.epilogue.scale_d or p.epilogue.amax) and p.d.dtype not in FP8,
    "cuBLASLt applies scales.d and amax to FP8 results only, not to {p.d.dtype}",
    "Fold scales.d into alpha, and drop amax",
)

_C_OF_LONG_VECTOR = Rule(
    lambda p, _: p.c and min(p.m, p.n) == 1 and max(p.m, p.n) > faults.LONGEST_VECTOR,
    "cuBLASLt {release} can add c wrongly to so long a vector",
    "Install 13.6.1 or later",
    fault=faults.LONG_VECTOR,
)

_ACTIVATED_BATCH_BIAS = Rule(
    lambda p, _: p.has_batch_bias and p.epilogue.activation in (RELU, GELU),
    "before {p.epilogue.activation}, cuBLASLt may add the first batch's bias to all batches",
    "Pass the bias as c",
)

# The library gives plain sums, and a kernel of ours applies the epilogue.
FINISH = (
    Rule(
        lambda p, _: p.is_scaled and p.dtype not in _SCALED,
        "cuBLASLt scales FP8 operands only, not {p.dtype}",
        "Drop the scales",
    ),
    Rule(
        lambda p, _: p.has_float16_sums and p.d.dtype is not F16,
        "cuBLASLt gives the float16 sums of fast_accum only in float16, not in {p.d.dtype}",
        "Drop out_dtype or fast_accum",
    ),
    Rule(
        lambda p, _: p.has_float16_sums and p.epilogue.activation is RELU,
        "no ReLU of cuBLASLt is known to keep a NaN among the float16 sums of fast_accum",
        "Drop the activation or fast_accum",
        fault=faults.RELU_NAN,
    ),
    Rule(
        lambda p, _: p.d.dtype.name not in result_dtypes(p),
        "cuBLASLt has no product from {p.dtype} to {p.d.dtype}",
        "Drop out_dtype",
    ),
    Rule(
        lambda p, on: VECTOR in p.modes and not (has_fine_scales(p, on) and p.batch == 1),
        "vector scales need compute capability 9.0, cuBLASLt 12.9 and one batch, "
        "and these are {gpu}, {release} and {p.batch}",
        "Use tensor scales",
    ),
    Rule(
        lambda p, _: p.dtype is E2M1 and VECTOR in (p.a.coarse.mode, p.b.coarse.mode),
        "cuBLASLt takes NVFP4's second scale only as one number, and not for each row",
        "Pass one float32",
    ),
    Rule(
        lambda p, _: p.d.dtype in FP8 and p.modes != TENSORS,
        "cuBLASLt gives FP8 results with tensor scales only, not with {p.modes}",
        "Use a wider result",
    ),
    Rule(
        lambda p, _: p.epilogue.scale_c and not (p.dtype in FP8 and p.modes == TENSORS),
        "cuBLASLt scales c for FP8 operands with tensor scales only",
        "Fold scales.c into beta",
    ),
    Rule(
        lambda p, _: p.epilogue.scale_c and p.options.batch_invariant,
        "with a scale of c, cuBLASLt may need an algorithm that is not batch-invariant",
        "Fold scales.c into beta",
    ),
    Rule(
        lambda p, _: (
            p.epilogue.amax and (p.batch > BATCH_LIMIT or is_huge(p.a.stored, p.b.stored, p.d))
        ),
        "a product of this size takes several calls, and each would overwrite amax",
        "Drop amax",
    ),
    _WIDE_D_SCALE._replace(fault=faults.IGNORED_D_SCALE),
    _WIDE_D_SCALE,  # later releases refuse it
    Rule(
        lambda p, _: p.epilogue.amax and p.epilogue.amax.alignment < FULL_ALIGNMENT,
        "cuBLASLt needs amax aligned to 16 bytes, and it is aligned to {p.epilogue.amax.alignment}",
        "Pass an array of its own",
    ),
    Rule(
        lambda p, _: p.c and p.c.dtype is not c_dtype(p),
        "cuBLASLt adds no {p.c.dtype} c to a {p.d.dtype} result",
        "Pass c in the result's dtype (bfloat16 for an FP8 result)",
    ),
    Rule(
        lambda p, _: (p.bias or p.epilogue.activation) and not p.dtype.is_real,
        "cuBLASLt has no bias or activation from {p.dtype} to {p.d.dtype}",
        "Drop them",
    ),
    ROW_BIAS,
    _ACTIVATED_BATCH_BIAS._replace(fault=faults.FIRST_BIAS),
    _ACTIVATED_BATCH_BIAS,  # later releases were seen to be right with small matrices only
    Rule(
        lambda p, _: p.has_batch_bias and not _takes_batch_bias(p),
        "cuBLASLt is known to add a bias for each batch only to aligned matrices in FP8, 16 bits "
        "or TF32 with a result of 16 bits or more, and this is {p.dtype} to {p.d.dtype} with "
        "m={p.m}, n={p.n} and k={p.k}",
        "Pass the bias as c",
    ),
    OWN_EPILOGUE,
    Rule(
        lambda p, _: p.bias and not bias_dtype(p).holds(p.bias.dtype),
        "cuBLASLt would round a {p.bias.dtype} bias before adding it to this product",
        "Pass the bias in the result's dtype (bfloat16 for FP8 operands, unless that is float16)",
    ),
    Rule(
        lambda p, _: (
            p.d.dtype.size == 2
            and (p.epilogue.activation is GELU or (p.bias and p.c))
            and not will_be_aligned(p)
        ),
        "cuBLASLt's kernels for unaligned sizes and addresses round to {p.d.dtype} before GELU, "
        "and between c and the bias (n={p.n}, k={p.k})",
        "Make n and k multiples of 8, and align every array to 16 bytes",
        fault=faults.EARLY_ROUNDING,
    ),
    Rule(
        lambda p, _: p.dtype in FP8 and p.c and p.epilogue.activation is GELU,
        "cuBLASLt {release} can get GELU wrong on FP8 operands with c",
        "Install 12.3.4 or later",
        fault=faults.GELU_IN_PLACE,
    ),
    Rule(
        lambda p, _: p.dtype in FP8 and p.c,
        "cuBLASLt {release} can get c wrong on FP8 operands",
        "Install 12.9.3 or later",
        fault=faults.FP8_ADDS_C,
    ),
    _C_OF_LONG_VECTOR,
    Rule(
        lambda p, _: p.epilogue.amax and p.options.batch_invariant,
        "cuBLASLt {release} has no batch-invariant algorithm with a sound amax",
        "Drop amax",
        fault=faults.WRONG_AMAX,
    ),
    Rule(
        lambda p, _: p.epilogue.activation is GELU and p.dtype is F64,
        "cuBLASLt's GELU is less exact than {p.dtype}",
        "Drop the activation",
    ),
)

# No added step helps.
REFUSED = (
    Rule(
        lambda p, _: p.a.dtype not in OPERANDS or not (p.b.dtype in OPERANDS or p.b.microscale),
        "no route multiplies {p.a.multiplied_as} by {p.b.encoding}",
        "Dequantise the operands",
    ),
    _C_OF_LONG_VECTOR._replace(  # our kernel adds no complex c
        applies=lambda p, on: p.dtype.is_complex and _C_OF_LONG_VECTOR.applies(p, on)
    ),
    Rule(
        lambda p, _: max(p.m, p.n, p.k) * max(p.dtype.size, p.d.dtype.size, 4) > _SIZE_LIMIT,
        "a row or column must stay below 2^31 bytes, and m, n and k are {p.m}, {p.n} and {p.k}",
        "Split the product",
    ),
    Rule(
        lambda p, on: p.options.fast_accum and (p.has_blocks or first(WIDEN, p, on)),
        "fast_accum is for products that the GPU runs natively with tensor or vector scales, "
        "not for {p.a.dtype} by {p.b.dtype} with scales {p.modes} on {gpu}",
        "Drop fast_accum",
    ),
    Rule(
        lambda p, on: (
            p.options.batch_invariant
            and p.dtype is not I8
            and (p.dtype.size > 2 or on.capability != HOPPER)
        ),
        "batch_invariant=True is promised for int8 on any GPU, and for 16-bit and FP8 operands on "
        "compute capability 9.0, but these are multiplied in {p.dtype} on {gpu}",
        "Use one of those",
    ),
    Rule(
        lambda p, _: p.options.batch_invariant and p.has_float16_sums,
        "batch_invariant=True cannot be promised for float16 sums",
        "Drop fast_accum",
    ),
    Rule(
        lambda p, _: p.options.batch_invariant and p.has_batch_bias and p.dtype is not I8,
        "batch_invariant=True cannot be promised for {p.dtype} with a bias for each batch",
        "Pass the bias as c",
    ),
    Rule(
        lambda p, on: (
            p.options.batch_invariant
            and not p.is_weight_only
            and (
                p.a.mode.block.rows > 1 or ((p.has_blocks or p.dtype is I8) and first(WIDEN, p, on))
            )
        ),
        "batch_invariant=True cannot be promised for {p.batch} {p.dtype} matrices with scales "
        "{p.modes} and k={p.k}",
        "Use tensor or vector scales",
    ),
)

ANY = Needs("cuBLASLt")  # any layout that a leading dimension describes
_WORTH_COPYING = 1 << 27  # multiplications; below this, a launch costs more than it gains
WORTH_PADDING = 1 << 20  # elements of a weight that is padded already


def aligned(who: str, dtype: Element, *, a_k_major: bool = False, b_k_major: bool = False) -> Needs:
    """What the fastest kernels of every type take."""
    multiple = max(FULL_ALIGNMENT // dtype.size, 1)
    return Needs(
        who,
        n_multiple=multiple,
        k_multiple=multiple,
        alignment=FULL_ALIGNMENT,
        a_k_major=a_k_major or dtype.size == 1,
        b_k_major=b_k_major or dtype.size == 1,
    )


def needs(product: Product) -> Needs:
    """What the library demands of this product's arrays, or is much faster with."""
    if product.dtype in FP8:
        return Needs(
            "an FP8 product with block scales" if product.has_blocks else "an FP8 product",
            m_multiple=4 if product.has_blocks else 1,
            n_multiple=max(FP8_MULTIPLE // product.d.dtype.size, 4),
            k_multiple=FP8_MULTIPLE,
            alignment=FP8_MULTIPLE,
            a_k_major=True,
            b_k_major=True,
        )
    if product.options.batch_invariant and product.dtype is not I8:
        return aligned("a batch-invariant product", product.dtype, a_k_major=True)
    if _is_worth_aligning(product):
        return aligned("a fast kernel", product.dtype)
    if product.dtype is I8:
        return Needs(
            "an int8 product",
            k_multiple=INT8_MULTIPLE,
            alignment=INT8_MULTIPLE,
            a_k_major=True,
            b_k_major=True,
            fault=faults.INT8_LAYOUTS,
        )
    return ANY


def microscaled_needs(product: Product, platform: Platform) -> Needs:
    """The same for MXFP8 and NVFP4. Their tiled scales have room for all of this padding."""
    who, fault = f"an {microscaled.title(product.b.mode)} product", faults.NVFP4_ROWS
    n_multiple = max(FP8_MULTIPLE // product.d.dtype.size, 4)
    is_uneven = product.dtype is E2M1 and product.n % faults.NVFP4_ROWS_MULTIPLE
    if is_uneven and fault.affects(platform.capability):
        who, n_multiple = f"{who} with the known fault {fault}", faults.NVFP4_ROWS_MULTIPLE
    return Needs(
        who,
        n_multiple=n_multiple,
        k_multiple=FP8_MULTIPLE,
        alignment=FP8_MULTIPLE,
        a_k_major=True,
        b_k_major=True,
    )


def _is_worth_aligning(product: Product) -> bool:
    """Whether aligned copies are allowed, and the faster kernel then gains more than they cost."""
    options, m, n, k = product.options, product.m, product.n, product.k
    uses_tensor_cores = product.dtype.size <= 2 or options.tf32
    may_copy = options.pads and not options.strict
    is_large = product.batch * m * n * k >= _WORTH_COPYING and min(m, n, k) >= 8
    is_large_layer = product.b.padded is not None and n * k >= WORTH_PADDING
    return uses_tensor_cores and may_copy and (is_large or is_large_layer)
