"""What cuSPARSELt can do by itself. Where these tables miss a case, its refusal decides."""

from ltbind._binding.library import faults
from ltbind._binding.library.loading import Version
from ltbind._formats.activations import GELU
from ltbind._formats.elements import BF16, F16, F32, FP8, I8, I32, Element
from ltbind._formats.encodings import Encodings
from ltbind._formats.scalings import TENSOR, VECTOR
from ltbind._product.fitting import Needs
from ltbind._product.product import Product
from ltbind._product.routes.cusparselt.library import (
    ALIGNMENT,
    DTYPES,
    SIZE_LIMIT,
    dense_multiple,
    sparse_multiple,
)
from ltbind._product.rules import OWN_EPILOGUE, ROW_BIAS, Rule

ENCODINGS = Encodings(DTYPES, (TENSOR, VECTOR))

# The library passes integer sums through float32. Half of this many products of int8 fit in it.
EXACT_K = 2048


def can_search(version: Version) -> bool:
    """Whether a compressed weight fits other algorithms than the default."""
    return version >= (0, 7)


def result_dtypes(product: Product) -> tuple[Element, ...]:
    """The types in which the library gives this product, rounded as ours are."""
    if product.dtype is I8:
        return (I32, F16, BF16)
    return (F16, BF16, F32) if product.dtype in FP8 else (product.dtype,)


def sums_dtype(product: Product) -> Element:
    """The widest type in which the library gives plain sums."""
    return product.dtype if product.dtype.size == 2 else product.dtype.accumulator


def bias_dtype(product: Product) -> Element:
    """The type of bias that the library takes."""
    return F32 if product.d.dtype is I32 else product.d.dtype


def needs(product: Product) -> Needs:
    """What the library demands of this product's arrays. Each new m costs it a plan."""
    who, m_multiple = "cuSPARSELt", dense_multiple(product.dtype)
    rows_are_copied = product.m % m_multiple != 0
    coarse_multiple = 1 << max(product.m.bit_length() - 4, 0)  # it adds at most an eighth
    if rows_are_copied and coarse_multiple > m_multiple and not product.options.strict:
        who = "a plan of cuSPARSELt that nearby row counts share"
        m_multiple = coarse_multiple
    return Needs(
        who,
        m_multiple=m_multiple,
        n_multiple=sparse_multiple(product.dtype),
        k_multiple=sparse_multiple(product.dtype),
        alignment=ALIGNMENT,
        a_k_major=True,
        b_k_major=True,
    )


# No added step helps.
REFUSED = (
    Rule(
        lambda p, _: p.options.batch_invariant,
        "batch_invariant=True cannot be promised for a sparse weight",
        "Use the dense weight, from to_dense()",
    ),
    Rule(
        lambda p, _: p.options.fast_accum,
        "fast_accum is not offered for a sparse weight",
        "Drop fast_accum",
    ),
    Rule(
        lambda p, _: p.has_blocks,
        "cuSPARSELt has no block scales {p.modes}",
        "Use tensor or vector scales",
    ),
    Rule(
        lambda p, _: p.dtype is not p.b.dtype,
        "cuSPARSELt does not mix FP8 kinds, and these are {p.dtype} and {p.b.dtype}",
        "Quantise both to one kind",
    ),
    Rule(
        lambda p, _: not (ENCODINGS.takes(p.a.encoding) and ENCODINGS.takes(p.b.encoding)),
        "cuSPARSELt does not multiply {p.a.encoding} by {p.b.encoding}",
        "Use tensor or vector scales",
    ),
    Rule(
        lambda p, _: p.dtype is F32 and not p.options.tf32,
        "cuSPARSELt multiplies float32 in TF32 only",
        "Accept that with precision='tf32'",
    ),
    Rule(
        lambda p, _: (
            p.dtype.size == 2
            and (p.is_scaled or p.epilogue.scale_d or not p.dtype.holds(p.d.dtype))
        ),
        "cuSPARSELt rounds the sums of {p.dtype} operands to {p.dtype}, which is too early for "
        "scales or for a result of another type",
        "Drop the scales and out_dtype",
    ),
    Rule(
        lambda p, _: p.dtype is I8 and p.k >= 1 << 18,
        "the int32 sums of a sparse int8 weight can overflow from k=262144 on, and k={p.k}",
        "Split k",
    ),
    Rule(
        lambda p, on: p.options.tune and not can_search(on.version),
        "in cuSPARSELt {release}, a compressed weight fits the default algorithm only",
        "Drop tune, or install 0.7 or later",
    ),
    Rule(
        lambda p, _: p.batch * p.m * max(p.n, p.k) > SIZE_LIMIT,
        "cuSPARSELt takes matrices of fewer than 2^31 elements, and this product has "
        "{p.batch} of m={p.m}, n={p.n} and k={p.k}",
        "Split the rows",
    ),
)

# The library gives plain sums, and a kernel of ours applies the epilogue.
FINISH = (
    Rule(
        lambda p, _: p.d.dtype not in result_dtypes(p),
        "cuSPARSELt has no product from {p.dtype} to {p.d.dtype} that rounds as ours do",
        "Drop out_dtype",
    ),
    Rule(
        lambda p, _: p.is_scaled and p.dtype in FP8,
        "cuSPARSELt ignores the scales of {p.dtype} operands",
        "Fold the scales into alpha",
        fault=faults.SPARSE_FP8_SCALES,
    ),
    Rule(
        lambda p, _: p.is_scaled and p.dtype is not I8,
        "cuSPARSELt takes scales for int8 operands only, not for {p.dtype}",
        "Fold the scales into alpha",
    ),
    Rule(
        lambda p, _: p.a.mode is VECTOR,
        "cuSPARSELt has no scale for each row of the dense operand",
        "Use a tensor scale for it",
    ),
    Rule(
        lambda p, _: p.is_scaled and p.c,
        "cuSPARSELt drops c when it is given scales",
        "Drop the scales",
        fault=faults.SPARSE_SCALAR_BETA,
    ),
    Rule(
        lambda p, _: p.is_scaled and p.batch > 1,
        "cuSPARSELt takes scales for one matrix only",
        "Drop the scales",
    ),
    Rule(
        lambda p, _: p.epilogue.scale_c,
        "cuSPARSELt has no scale for c",
        "Fold scales.c into beta",
    ),
    Rule(
        lambda p, _: p.epilogue.scale_d or p.epilogue.amax,
        "cuSPARSELt has no output scale and no amax",
        "Fold scales.d into alpha, and drop amax",
    ),
    Rule(
        lambda p, _: p.c and p.c.dtype is not p.d.dtype,
        "cuSPARSELt adds no {p.c.dtype} c to a {p.d.dtype} result",
        "Pass c in the result's dtype",
    ),
    Rule(
        lambda p, _: p.d.dtype is I32 and (p.c or p.bias or p.epilogue.activation),
        "cuSPARSELt's epilogue for int32 results works in float32, which is not exact",
        "Drop c, the bias and the activation",
        fault=faults.SPARSE_INT32,
    ),
    Rule(
        lambda p, _: p.d.dtype is I32 and p.k > EXACT_K,
        "cuSPARSELt rounds int32 sums past 2^24, so k={p.k} is added up in parts of 2048",
        "Choose a floating-point out_dtype, which takes one pass",
        fault=faults.SPARSE_INT32,
    ),
    ROW_BIAS,
    OWN_EPILOGUE,
    Rule(
        lambda p, _: p.bias and not bias_dtype(p).holds(p.bias.dtype),
        "cuSPARSELt would round a {p.bias.dtype} bias to {p.d.dtype} before adding it",
        "Pass the bias in the result's dtype",
    ),
    Rule(
        lambda p, _: p.epilogue.activation is GELU and not (p.dtype in FP8 and p.d.dtype is BF16),
        "cuSPARSELt has no GELU from {p.dtype} to {p.d.dtype}",
        "Drop the activation",
    ),
)
