"""Which dense products cuBLASLt 13.1 runs on an H100, and its status for the others.

The checks stand in the library's order, which decides the status when several would fail. Where a
fallback kernel takes some sizes of an otherwise refused product, the emulator refuses them all.
"""

from ltbind.testing._gpu import NotEmulated, alignment, require
from ltbind.testing._lt import problem as c
from ltbind.testing._lt.descriptors import GROUPED, INVARIANCE_UNSET, POINTER_ARRAY, STRIDED
from ltbind.testing._lt.library import INVALID_VALUE, NOT_SUPPORTED
from ltbind.testing._lt.matrices import COL, CONJUGATE, ROW, N, least_ld, require_plain, shape_after
from ltbind.testing._lt.problem import Problem
from ltbind.testing._numbers import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    FP8,
    I8,
    I32,
    STORAGE,
)
from ltbind.testing._setting import HOPPER

_EPILOGUES = (1, 2, 4, 6, 32, 36, 130, 134, 136, 152, 160, 164, 192, 208, 256, 512)
# The training epilogues that FP8 kernels lack, by A's scale mode and the size of D's type.
_FP8_LACKS = {
    (c.TENSOR, 1): (136, 152, 192, 208),
    (c.TENSOR, 4): (152, 164, 208),
    (c.OUTER_VECTOR, 2): (134, 160, 164),
    (c.OUTER_VECTOR, 4): (134, 152, 164, 208),
    (c.VEC128, 2): (160, 164),
    (c.VEC128, 4): (152, 160, 164, 208),
    (c.BLOCK128, 2): (134, 164),
    (c.BLOCK128, 4): (134, 152, 164, 208),
}
_FULL = 2
_MODES = [
    (c.TENSOR, c.TENSOR),
    (c.OUTER_VECTOR, c.OUTER_VECTOR),
    (c.VEC128, c.VEC128),
    (c.VEC128, c.BLOCK128),
    (c.BLOCK128, c.VEC128),
]

# Compute type, A, B, C, D -> scale type.
_TYPES = {
    (c.COMPUTE_16F, F16, F16, F16, F16): F16,
    (c.COMPUTE_32I, I8, I8, I32, I32): I32,
    (c.COMPUTE_32I, I8, I8, I8, I8): F32,
    (c.COMPUTE_32F, I8, I8, F32, F32): F32,
    (c.COMPUTE_32F, C64, C64, C64, C64): C64,
    **{(c.COMPUTE_64F, t, t, t, t): t for t in (F64, C128)},
    **{(c.COMPUTE_32F, t, t, out, out): F32 for t in (F16, BF16, F32) for out in (t, F32)},
    **{
        (c.COMPUTE_32F, a, b, wide, d): F32
        for a, b in ((E4M3, E4M3), (E4M3, E5M2), (E5M2, E4M3))
        for wide in (F16, BF16, F32)
        for d in ((wide,) if wide == F32 else (wide, E4M3, a, b))
    },
}


def _scale_type(compute: int, *dtypes: int) -> int | None:
    if compute in c.FAST_32F and E5M2 not in dtypes:
        compute = c.COMPUTE_32F
    elif compute in c.PEDANTIC and dtypes[0] not in FP8:
        compute -= 1
    return _TYPES.get((compute, *dtypes))  # type: ignore[arg-type]


def has_types(compute: int, scale_type: int, *dtypes: int) -> bool:
    return _scale_type(compute, *dtypes) == scale_type


def check(p: Problem) -> None:
    desc = p.desc
    if desc.emulation_desc or desc.fill_mode != _FULL or desc.invariance != INVARIANCE_UNSET:
        raise NotEmulated("the emulator covers no emulation, fill mode or batch invariance flags.")
    require_plain(*p.layouts)
    _unsupported_unless(all(x.order in (COL, ROW) for x in p.layouts), "no kernel has tiled orders")
    _check_types(p)
    _check_output(p)
    _check_scales(p)
    _check_aux_type(p)
    check_shapes(p)
    _check_batch_types(p)
    _check_batches(p)
    _check_gpu(p)
    if p.is_fp8:
        _check_k_major(p, 1)
    _check_aux_ld(p)
    _check_kernels(p)
    if p.is_fp8:
        _check_fp8_kernels(p)
    elif desc.compute in (c.COMPUTE_32I, c.COMPUTE_32I + 1):
        _check_int8_kernels(p)


def _invalid_unless(condition: object, reason: str) -> None:
    require(condition, INVALID_VALUE, reason)


def _unsupported_unless(condition: object, reason: str) -> None:
    require(condition, NOT_SUPPORTED, reason)


def _check_gpu(p: Problem) -> None:
    release, _, capability = p.setting
    _unsupported_unless(release < (13,) or capability >= (7, 5), "CUDA 13 starts at capability 7.5")
    first = (8, 9) if release >= (12, 1, 3) else HOPPER
    _unsupported_unless(not p.is_fp8 or capability >= first, "no FP8 kernel is for this GPU")
    fine = {c.OUTER_VECTOR, c.VEC128, c.BLOCK128}.intersection(p.modes)
    _unsupported_unless(not fine or capability == HOPPER, "these scale modes are for Hopper only")
    grouped = capability[0] in (10, 11) or (capability == HOPPER and release >= (13, 4))
    _unsupported_unless(p.d.batch_mode != GROUPED or grouped, "no grouped kernel is for this GPU")


def _check_batches(p: Problem) -> None:
    desc, mode = p.desc, p.d.batch_mode
    _invalid_unless(all(x.batch_mode == mode for x in p.layouts), "the batch modes differ")
    has_factors = desc.alpha_group_stride or desc.beta_group_stride
    _invalid_unless(mode == GROUPED or not has_factors, "only groups have their own alpha or beta")
    if mode == GROUPED:
        arrays = (array for x in p.layouts for array in (x.rows_array, x.cols_array, x.ld_array))
        _invalid_unless(all(arrays), "a grouped layout lacks an array")
        widths = {(x.wide_sizes, x.wide_ld) for x in p.layouts}
        _invalid_unless(len(widths) == 1, "the layouts' arrays differ in integer width")
    else:
        _invalid_unless(mode in (STRIDED, POINTER_ARRAY), f"unknown batch mode {mode}")
    _unsupported_unless(
        not mode or desc.epilogue == c.NO_EPILOGUE, "this batch mode has no epilogue"
    )


def _check_batch_types(p: Problem) -> None:
    if p.d.batch_mode == POINTER_ARRAY:
        _invalid_unless(p.modes == _MODES[0], "a pointer-array batch needs tensor scales")
    elif p.d.batch_mode == GROUPED:
        paired = c.OUTER_VECTOR not in p.modes and p.modes.count(c.PER_BATCH) != 1
        _invalid_unless(paired or c.BLOCK128 in p.modes, "groups cannot have these scale modes")
        _unsupported_unless(p.desc.compute not in c.PEDANTIC, "no grouped kernel is pedantic")
        _unsupported_unless(p.a.dtype in (F16, BF16, *FP8), "no grouped kernel has these types")


def _check_sums(p: Problem) -> None:
    """Those of BGRADA and BGRADB."""
    epilogue = p.desc.epilogue
    if epilogue & (c.BGRADA | c.BGRADB):
        _unsupported_unless(p.a.dtype in (F16, BF16, F32, F64), "no sums of operands of this type")
        _unsupported_unless(epilogue in (c.BGRADA, c.BGRADB), "sums go with no other epilogue")
    if epilogue == c.BGRADA:
        plain = p.a.order == COL and p.desc.op_a == N
        _unsupported_unless(plain, "BGRADA needs a column-major A that is not transposed")
    if epilogue == c.BGRADB:
        transposed = p.b.order == COL and p.desc.op_b != N
        _unsupported_unless(transposed, "BGRADB needs a column-major B that is transposed")


def _check_aux_type(p: Problem) -> None:
    desc = p.desc
    is_narrow = p.has_gelu_aux and p.aux_type == E4M3 and p.types[2:] == (E4M3, E4M3, F16, E4M3)
    _invalid_unless(
        is_narrow or not (desc.aux_scale or desc.aux_amax),
        "a scale or amax of aux needs an FP8 aux",
    )
    if p.has_gelu_aux:
        _invalid_unless(is_narrow or p.aux_type == p.c.dtype, "aux must have the type of C")
    elif desc.epilogue & c.AUX:
        _invalid_unless(desc.aux_type == -1, "the aux of ReLU is a bit mask, and has no type")


def _check_aux_ld(p: Problem) -> None:
    if p.desc.epilogue & c.AUX and p.desc.aux:
        _invalid_unless(p.desc.aux_ld >= p.d.rows, "the ld of aux is less than the rows of D")
        whole = p.has_gelu_aux or p.desc.aux_ld % 128 == 0
        _invalid_unless(whole, "the ld of a bit mask is not a multiple of 128")


def _check_types(p: Problem) -> None:
    compute, scale_type, a, b, c_type, d = p.types
    # Outside FP8, the library picks a family of kernels by D and one operand alone.
    first = b if p.d.order == ROW else a
    family = (a, b, c_type, d) if first in FP8 else (first, first, d, d)
    expected = _scale_type(c.COMPUTE_32F if compute in c.FAST_32F else compute, *family)
    _unsupported_unless(expected is not None, "no kernel has these types")
    _invalid_unless((a, b, c_type, d) == family, "A and B, or C and D, differ in type")
    _invalid_unless(scale_type == expected, f"these types need the scale type {expected}")


def _check_output(p: Problem) -> None:
    _invalid_unless(p.c.order == p.d.order, "C and D differ in order")
    _invalid_unless((p.c.rows, p.c.cols) == (p.d.rows, p.d.cols), "C and D differ in shape")
    _check_sums(p)
    by_columns = p.d.order != ROW or not p.desc.epilogue & (c.WITH_BIAS | c.AUX)
    _unsupported_unless(by_columns, "a bias or aux needs a column-major D")
    stated = p.is_fp8 or p.desc.bias_type in (-1, p.bias_type)
    _invalid_unless(stated, f"the bias type must be {p.bias_type}")
    if p.desc.epilogue & c.WITH_BIAS:
        size = STORAGE[p.d.dtype].itemsize
        _invalid_unless(p.desc.bias % size == 0, f"the bias is not aligned to {size} bytes")


def _check_scales(p: Problem) -> None:
    desc = p.desc
    if desc.c_mode or desc.d_mode or desc.d_out_mode or desc.d_out_scale:
        raise NotEmulated("the emulator covers one scale for C and one for D.")
    if not p.is_fp8:
        pointers = (desc.a_scale, desc.b_scale, desc.c_scale, desc.d_scale, desc.amax)
        _invalid_unless(not any(pointers + p.modes), "scales and amax are for FP8 only")
        _invalid_unless(not desc.fast_accum, "fast accumulation is for FP8 only")
        return
    newest = max(p.modes)
    since = (13, 2) if newest >= c.PER_BATCH else (12, 9) if newest >= c.OUTER_VECTOR else ()
    _invalid_unless(p.setting.cublaslt >= since, f"unknown scale mode {newest}")
    per_tensor = {c.TENSOR, c.PER_BATCH}.issuperset(p.modes)
    hopper = {c.OUTER_VECTOR, c.VEC128, c.BLOCK128}
    known = per_tensor or p.modes == (c.VEC32, c.VEC32) or hopper.issuperset(p.modes)
    _invalid_unless(known, "these scale modes do not go together")
    _invalid_unless(per_tensor or p.d.dtype not in FP8, "an FP8 D needs tensor scales")
    _invalid_unless(per_tensor or (desc.a_scale and desc.b_scale), "these modes need both scales")
    _invalid_unless(per_tensor or not desc.c_scale, "a C scale needs tensor scales")
    takes_them = p.d.dtype in FP8 or p.setting.cublaslt < (13,)  # which ignores the scale
    _invalid_unless(
        takes_them or not (desc.d_scale or desc.amax), "a D scale or amax needs an FP8 D"
    )


def check_shapes(p: Problem) -> None:
    desc = p.desc
    _invalid_unless(desc.epilogue in _EPILOGUES, f"unknown epilogue {desc.epilogue}")
    _invalid_unless(desc.pointer_mode in range(5), f"unknown pointer mode {desc.pointer_mode}")
    _invalid_unless({desc.op_a, desc.op_b, desc.op_c} <= {0, 1, 2}, "unknown operation")
    _invalid_unless(
        len({x.batch for x in p.layouts}) == 1 and p.d.batch > 0,
        "the batch counts differ or are not positive",
    )
    (m, k), (k_b, n) = shape_after(p.a, desc.op_a), shape_after(p.b, desc.op_b)
    _invalid_unless(k == k_b, f"A has k={k} and B has k={k_b}")
    _invalid_unless((m, n) == (p.d.rows, p.d.cols), f"D must be {m} by {n}")
    for name, layout in zip("ABCD", p.layouts, strict=True):
        least = max(least_ld(layout), name == "D" and layout.batch_mode != GROUPED)
        broadcast = layout.ld == 0 and name == "C"
        _invalid_unless(
            layout.ld >= least or broadcast, f"{name} has ld {layout.ld}, less than {least}"
        )


def _check_kernels(p: Problem) -> None:
    desc = p.desc
    _unsupported_unless(desc.op_c == N, "C cannot be transposed")
    sizes = (size for x in p.layouts for size in (x.rows, x.cols, x.ld))
    _unsupported_unless(max(sizes) < 2**31, "a size or leading dimension exceeds 32 bits")
    vectors = (c.VECTOR_BETA_HOST,) if p.d.dtype == I8 else ()
    _unsupported_unless(
        desc.pointer_mode in (c.HOST, c.DEVICE, *vectors), "no kernel has this pointer mode"
    )
    if p.d.dtype in (I32, C64, C128):
        _unsupported_unless(desc.epilogue == c.NO_EPILOGUE, "no epilogue for this type of D")
    if p.d.dtype in (C64, C128):
        for layout, op in (p.a, desc.op_a), (p.b, desc.op_b):
            _unsupported_unless(
                op != CONJUGATE or layout.order == p.d.order, "a conjugated operand needs D's order"
            )


def _check_k_major(p: Problem, multiple: int) -> None:
    a, b = (p.desc.op_a == N) == (p.a.order == ROW), (p.desc.op_b == N) == (p.b.order == COL)
    _unsupported_unless(a and b, "8-bit types need k contiguous in A and B")
    _unsupported_unless(p.k % multiple == 0, f"k={p.k} is not a multiple of {multiple}")


def _check_line(p: Problem, multiple: int) -> None:
    for name, layout in ("C", p.c), ("D", p.d):
        size = least_ld(layout) * STORAGE[layout.dtype].itemsize
        _unsupported_unless(
            size % multiple == 0, f"a line of {name} is not a multiple of {multiple} bytes"
        )


def _check_int8_kernels(p: Problem) -> None:
    _check_k_major(p, 4)
    _check_line(p, 4)


def _check_fp8_kernels(p: Problem) -> None:
    desc = p.desc
    _check_k_major(p, 16)
    _check_line(p, 16)
    _unsupported_unless(has_types(*p.types), "no kernel has this compute type for e5m2")
    grouped = p.d.batch_mode == GROUPED
    modes = _MODES + [(c.PER_BATCH, c.PER_BATCH)] * grouped
    _unsupported_unless(p.modes in modes, "no kernel has these scale modes")
    single = grouped or p.d.batch == 1
    _unsupported_unless(p.modes == _MODES[0] or single, "batches need tensor scales")
    _unsupported_unless(
        c.VEC128 not in p.modes or not desc.fast_accum, "no fast accumulation with block scales"
    )
    check_strips(p)
    lacking = _FP8_LACKS.get((desc.a_mode, STORAGE[p.d.dtype].itemsize), ())
    if desc.fast_accum and desc.a_mode == c.OUTER_VECTOR and p.d.dtype != F32:
        lacking = tuple(set(lacking) - {c.GELU | c.AUX | c.BIAS})
    _unsupported_unless(
        desc.epilogue not in lacking, "no FP8 kernel has this epilogue with these scales and this D"
    )
    if desc.epilogue & c.WITH_BIAS:
        _unsupported_unless(
            desc.bias_type in (-1, p.bias_type), f"the bias type must be {p.bias_type}"
        )
    if desc.epilogue & c.WITH_BIAS:
        stride = 2 * desc.bias_stride * (p.d.batch > 1)
        _unsupported_unless(
            alignment(desc.bias, stride) >= 16, "the bias is not aligned to 16 bytes"
        )


def check_strips(p: Problem) -> None:
    for mode, size in zip(p.modes, (p.d.rows, p.d.cols), strict=True):
        _unsupported_unless(
            mode != c.VEC128 or size % 4 == 0, "1x128 scales need a multiple of 4 lines"
        )


def least_alignments(p: Problem) -> list[int]:
    """What the least demanding kernel needs of A, B, C and D, in bytes."""
    if p.is_fp8:
        return [16] * 4
    if p.a.dtype == I8 and p.d.dtype != F32:
        return [4] * 4
    return [STORAGE[layout.dtype].itemsize for layout in p.layouts]
