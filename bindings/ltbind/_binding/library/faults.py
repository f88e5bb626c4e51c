"""The known faults of NVIDIA's libraries. docs/faults.md is written from this table.

A guard asks its row whether it `affects` the GPU, and tells `explain()` when it changes a plan.
A row also says what the checked functions of `lt` and `splt` do about it.
"""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from ltbind._binding.library.errors import RefusedCall, UnsupportedError
from ltbind._binding.library.libraries import Library, cublaslt, cusparselt
from ltbind._binding.library.loading import dotted
from ltbind_dynload import Once

Release = tuple[int, ...]
Span = tuple[Release, Release]  # the first release with a fault, and the one that fixes it

OLDEST: Release = (0,)
UNFIXED: Release = (1000,)

LONGEST_VECTOR = 3_145_680  # that `long-vector` spares
SMALL_OPERAND = 1 << 20  # bytes, for `shared-batch`; NVIDIA says "a few hundred KB"
HUGE_SPAN = 1 << 31  # for `huge-spans`
NVFP4_ROWS_MULTIPLE = 64  # that `nvfp4-rows` spares
FIRST_FRAGILE_ID = 36  # for `sparse-float16-trap`


class Effect(enum.StrEnum):
    WRONG = "wrong result"
    CRASH = "crash"
    HANG = "hang"
    ERROR = "error"
    SLOW = "slow"


class LowLevel(enum.StrEnum):
    """What `lt` and `splt` do. docs/low-level.md explains each."""

    REPAIRS = "repairs"
    SUBSTITUTES = "substitutes"
    ADDS_A_STEP = "adds a step"
    REFUSES = "refuses"
    WARNS = "warns"
    ARITHMETIC = "arithmetic"
    PASSES_ON = "passes it on"


class Fault(NamedTuple):
    """One known fault: a row of the table."""

    name: str
    library: Library
    effect: Effect
    condition: str
    way_round: str | None
    """What the array functions do, if anything."""
    low_level: LowLevel
    releases: tuple[Span, ...]
    capabilities: tuple[tuple[int, ...], ...]
    """Major, or major and minor. None at all stands for every GPU."""
    number: str | None
    """In NVIDIA's release notes."""
    seen: bool
    """Whether it was reproduced, on compute capability 9.0, and not only read about."""

    def __str__(self) -> str:
        return f"{self.name} (NVIDIA {self.number})" if self.number else self.name

    @property
    def is_in_release(self) -> bool:
        """Whether the loaded release has it, on any GPU."""
        return any(first <= self.library.version < fixed for first, fixed in self.releases)

    def affects(self, capability: tuple[int, int]) -> bool:
        """Whether the loaded release has it on this GPU."""
        return self.name in _present[self.library][capability]

    @property
    def fixed_in(self) -> str | None:
        """The next release after the loaded one that lacks it."""
        later = (fixed for _, fixed in self.releases if self.library.version < fixed < UNFIXED)
        return next(map(dotted, later), None)

    def describe(self) -> str:
        """For a message."""
        title = self.library._source.title
        text = f"{title} {dotted(self.library.version)} has the fault {self}. {self.condition}."
        return f"{text} {title} {self.fixed_in} is free of it." if self.fixed_in else text

    def cited(self, why: str) -> str:
        """A reason for an added step, with the name of this row."""
        return f"{why}: the known fault {self}"

    @property
    def avoided(self) -> str:
        """A line of `explain()`."""
        return f"Known fault avoided: {self}. {self.condition}. Way round: {self.way_round}."

    def refusal(self, cure: str) -> UnsupportedError:
        return UnsupportedError(f"{self.describe()} {cure}.")

    def refusal_of(self, function: str, cure: str) -> RefusedCall:
        """For a checked function, by its C name."""
        return refusal(self.library, function, f"{self.describe()} {cure}.")


def refusal(library: Library, function: str, why: str) -> RefusedCall:
    """The error of a checked function that will not make its call."""
    return RefusedCall(function, library._api.Status.NOT_SUPPORTED, why)


TABLE: list[Fault] = []
_ignored: list[Fault] = []


def _names_present(library: Library, capability: tuple[int, int]) -> frozenset[str]:
    in_release = (fault for fault in TABLE if fault.library is library and fault.is_in_release)
    return frozenset(
        fault.name for fault in in_release if _is_on(fault, capability) and fault not in _ignored
    )


def _is_on(fault: Fault, capability: tuple[int, int]) -> bool:
    major, _ = capability
    listed = fault.capabilities
    return not listed or capability in listed or (major,) in listed


# Each new problem asks two dozen rows, and without this table each would take 2 us.
_present = {
    library: library._for_each_side(Once(partial(_names_present, library)))
    for library in (cublaslt, cusparselt)
}


@contextmanager
def ignoring(fault: Fault) -> Iterator[None]:
    """New plans and the checked functions run into this fault, to show if the library has it."""
    _ignored.append(fault)
    fault.library._forget()
    try:
        yield
    finally:
        _ignored.remove(fault)
        fault.library._forget()


def _row(
    name: str,
    effect: Effect,
    condition: str,
    way_round: str | None,
    *releases: Span,
    low_level: LowLevel,
    on: tuple[tuple[int, ...], ...] = (),
    number: str | None = None,
    seen: bool = False,
) -> Fault:
    """Add a fault to the table. Without `releases` all have it, and without `on` all GPUs."""
    fault = Fault(
        name=name,
        library=cusparselt if name.startswith("sparse-") else cublaslt,
        effect=effect,
        condition=condition,
        way_round=way_round,
        low_level=low_level,
        releases=releases or ((OLDEST, UNFIXED),),
        capabilities=on,
        number=number,
        seen=seen,
    )
    TABLE.append(fault)
    return fault


def _until_the_patches(first: Release) -> tuple[Span, ...]:
    """One set of fixes went into four branches of cuBLAS."""
    return (first, (12, 8, 5)), ((12, 9), (12, 9, 2)), ((13, 0), (13, 1, 1)), ((13, 2), (13, 2, 2))


_HOPPER = ((9, 0),)
_ALGORITHM_66 = (12, 6, 3)  # the first release that has it

# cuBLASLt: particular algorithms.

SPLIT_K_TAIL = _row(
    "split-k-tail",
    Effect.WRONG,
    "Algorithm 66 drops the last k % splits terms when k // splits is a multiple of its stage",
    "Another split count or algorithm",
    (_ALGORITHM_66, (13, 8)),
    low_level=LowLevel.REPAIRS,
    on=((9, 0), (10,), (11,)),
    number="6580689",
    seen=True,
)
ZERO_ALPHA = _row(
    "zero-alpha",
    Effect.WRONG,
    "With m or n of 1, alpha 0 and beta 1, algorithm 13 leaves the result unwritten. "
    "When C is D, so does 14, and the epilogue is lost",
    "Another algorithm, in the calls with alpha 0",
    ((13, 0), UNFIXED),
    low_level=LowLevel.SUBSTITUTES,
    seen=True,
)
VECTOR_BIAS = _row(
    "vector-bias",
    Effect.WRONG,
    "With m or n of 1, algorithm 13 can misread or drop the bias",
    "Another algorithm",
    (OLDEST, (12, 8, 4)),
    low_level=LowLevel.REPAIRS,
    number="5104822",
    seen=True,
)
MPS_CLUSTERS = _row(
    "mps-clusters",
    Effect.WRONG,
    "With a part of the GPU under MPS, algorithm 66 leaves parts of the result unwritten if its "
    "clusters have 4 blocks or more",
    "Clusters of at most 2 blocks, under MPS",
    (_ALGORITHM_66, (13, 10)),
    low_level=LowLevel.REPAIRS,
    on=_HOPPER,
    number="6862950",
)
LARGE_CLUSTERS = _row(
    "large-clusters",
    Effect.WRONG,
    "Beside other work, algorithm 66 adds C wrongly if its clusters have 8 blocks or more",
    "Smaller clusters",
    low_level=LowLevel.SUBSTITUTES,
    on=((10,), (11,)),
)
TENSOR_MEMORY = _row(
    "tensor-memory",
    Effect.WRONG,
    "Algorithm 66 is wrong while another kernel uses Tensor Memory. A plan with it warns",
    None,  # other algorithms, where there are any, are far slower
    *_until_the_patches((12, 8)),
    low_level=LowLevel.WARNS,
    on=((10,), (11,)),
    number="5807900",
)
ZERO_C_SCALE = _row(
    "zero-c-scale",
    Effect.HANG,
    "Algorithm 66 hangs on FP8 when the scale of C is 0 and beta is not",
    "Another algorithm, or a kernel that applies the epilogue",
    *_until_the_patches(_ALGORITHM_66),
    low_level=LowLevel.REPAIRS,
    on=_HOPPER,
    number="CUB-9627",
)
FP8_ADDS_C = _row(
    "fp8-adds-c",
    Effect.WRONG,
    "Some FP8 kernels of algorithm 66 give garbage or crash when they read C",
    "A kernel that applies the epilogue",
    (_ALGORITHM_66, (12, 9, 3)),
    low_level=LowLevel.SUBSTITUTES,
    on=_HOPPER,
    seen=True,
)
WRONG_AMAX = _row(
    "wrong-amax",
    Effect.WRONG,
    "Algorithm 66 can give a wrong amax",
    "Another algorithm, or a kernel that applies the epilogue",
    (_ALGORITHM_66, (12, 6, 4)),
    low_level=LowLevel.REPAIRS,
    on=_HOPPER,
    number="4941052",
)
IN_PLACE_ROUNDING = _row(
    "in-place-rounding",
    Effect.WRONG,
    "When C is D and beta is 1 on the host, algorithm 66 rounds to 16 bits before it adds C",
    "Alpha and beta on the device, in those calls",
    (_ALGORITHM_66, UNFIXED),
    low_level=LowLevel.ARITHMETIC,
    on=((9, 0), (10,), (11,)),
    seen=True,
)
UNFUSED_EPILOGUE = _row(
    "unfused-epilogue",
    Effect.WRONG,
    "For aligned matrices too, most algorithms from before Hopper round to 16 bits before GELU, "
    "before the bias if k is split, and some between C and the bias",
    "An algorithm that fuses them, or a kernel that applies the epilogue",
    low_level=LowLevel.ARITHMETIC,
    seen=True,
)
RELU_NAN = _row(
    "relu-nan",
    Effect.WRONG,
    "The ReLU of algorithms 20, 21, 23 and 24 turns NaN into 0. Those that do not run on Hopper "
    "may do so too",
    "An algorithm that was seen to keep it, or a kernel that applies ReLU",
    low_level=LowLevel.ARITHMETIC,
    seen=True,
)
INT8_C_PITCH = _row(
    "int8-c-pitch",
    Effect.WRONG,
    "Algorithm 20 misreads an int32 C whose leading dimension is not that of D",
    "Another algorithm; off Hopper, C is copied into the result first",
    low_level=LowLevel.REPAIRS,
    seen=True,
)
SPLIT_K_AMAX = _row(
    "split-k-amax",
    Effect.WRONG,
    "Split-K can leave amax at 0",
    "No split-K with amax",
    low_level=LowLevel.REPAIRS,
)

# cuBLASLt: whole kinds of product.

TF32_OVERRIDE = _row(
    "tf32-override",
    Effect.WRONG,
    "NVIDIA_TF32_OVERRIDE=1 turns float32 and complex64 into TF32",
    "The pedantic compute type, which ignores the variable",
    low_level=LowLevel.WARNS,
    seen=True,
)
EARLY_ROUNDING = _row(
    "early-rounding",
    Effect.WRONG,
    "Kernels for unaligned 16-bit matrices round before GELU, between C and the bias, and before "
    "the bias if k is split. With a split k, GELU's aux can be rounded early too",
    "A kernel that applies the epilogue, or no split-K",
    low_level=LowLevel.ARITHMETIC,
    seen=True,
)
IGNORED_D_SCALE = _row(
    "ignored-d-scale",
    Effect.WRONG,
    "A scale of D, and before 12.4.5 amax, is ignored unless D is FP8",
    "A kernel that applies the epilogue",
    (OLDEST, (13, 0)),
    low_level=LowLevel.WARNS,
)
GELU_IN_PLACE = _row(
    "gelu-in-place",
    Effect.WRONG,
    "FP8 with GELU is wrong when C is D and beta is 1",
    "A kernel that applies the epilogue",
    (OLDEST, (12, 3, 4)),
    low_level=LowLevel.WARNS,
)
FIRST_BIAS = _row(
    "first-bias",
    Effect.WRONG,
    "With ReLU or GELU and a bias for each batch, some kernels add the first bias to all batches",
    "A kernel that applies the epilogue",
    (OLDEST, (13, 1)),  # NVIDIA lists it for 12.2, and names no fix. The GPU record is of 13.1
    low_level=LowLevel.WARNS,
    on=((9, 0),),
)
EARLY_SCALARS = _row(
    "early-scalars",
    Effect.WRONG,
    "An alpha or beta on the device is read before the kernel that writes it has ended, if that "
    "lets the next one start early",
    "They are constants, are written by a memset, or a kernel that does not start early runs in "
    "between",
    ((13, 1), (13, 6, 1)),
    low_level=LowLevel.WARNS,
    on=((10,), (12,)),
    number="CUB-10409",
)
LONG_VECTOR = _row(
    "long-vector",
    Effect.WRONG,
    "With m or n of 1 and the other above 3,145,680, C can be added wrongly",
    "A kernel that applies the epilogue; complex types are refused",
    ((13, 6), (13, 6, 1)),
    low_level=LowLevel.WARNS,
    on=((12,),),
    number="CUB-10445",
)
BATCHED_C = _row(
    "batched-c",
    Effect.CRASH,
    "A batch faults when C is not D and beta is not 0",
    "C is copied into the result first",
    (OLDEST, (12, 5, 3)),
    low_level=LowLevel.ADDS_A_STEP,
    on=((6,),),
    number="4566993",
)
BATCHED_TF32 = _row(
    "batched-tf32",
    Effect.CRASH,
    "A batch in TF32 can fault when C and D lie differently",
    "C is copied into the result first",
    low_level=LowLevel.ADDS_A_STEP,
    seen=True,
)
SHARED_BATCH = _row(
    "shared-batch",
    Effect.CRASH,
    "A small operand with a zero or overlapping batch stride is read out of bounds",
    "A copy of it with 1 MiB of room behind",
    ((13, 1), (13, 6, 1)),
    low_level=LowLevel.WARNS,
    on=((12,),),
    number="6040940",
)
HUGE_SPANS = _row(
    "huge-spans",
    Effect.CRASH,
    "Some kernels fault once a leading dimension has 2^31 bytes or a matrix spans 2^31 elements",
    "Far rows are copied, and the product is split",
    low_level=LowLevel.WARNS,
    number="CUB-9572, 5113092",
    seen=True,
)
INT8_LAYOUTS = _row(
    "int8-layouts",
    Effect.ERROR,
    "For int8 without a contiguous k, algorithms are offered that then fail",
    "The operands are copied",
    low_level=LowLevel.PASSES_ON,
    seen=True,
)
ADA_FP8 = _row(
    "ada-fp8",
    Effect.ERROR,
    "There are no FP8 kernels for this GPU",
    "The operands are converted to 16 bits",
    (OLDEST, (12, 1, 3)),
    low_level=LowLevel.PASSES_ON,
    on=((8, 9),),
)
CAPTURED_HEURISTIC = _row(
    "captured-heuristic",
    Effect.ERROR,
    "The heuristic breaks the capture of a blocking stream",
    "A new plan is refused there, with the cure",
    ((13, 5, 1), (13, 6, 1)),
    low_level=LowLevel.WARNS,
    number="6288786",
)
NULL_TRANSFORM_B = _row(
    "null-transform-b",
    Effect.CRASH,
    "A transform with a null B faults unless beta is 0, and if it is a plain copy, it does only "
    "the first matrix of a batch",
    "`transform` always passes a B",
    low_level=LowLevel.REFUSES,
    seen=True,
)
GROUPED_SCALARS = _row(
    "grouped-scalars",
    Effect.WRONG,
    "Grouped GEMM is wrong with host alpha and beta, and before 13.6.1 hangs on a workspace that "
    "is used again",
    "`grouped_matmul` takes another route",
    ((13, 4), (13, 8)),
    low_level=LowLevel.WARNS,
    on=_HOPPER,
    number="6681084, 6456362",
)
GROUPED_EMPTY = _row(
    "grouped-empty",
    Effect.CRASH,
    "Grouped GEMM skips groups with k=0, or faults on their scales",
    "`grouped_matmul` never passes k=0",
    ((13, 2), (13, 10)),
    low_level=LowLevel.WARNS,
    on=((9, 0), (10,), (11,)),
    number="CUB-9529, CUB-10481",
)
GROUPED_BLACKWELL = _row(
    "grouped-blackwell",
    Effect.WRONG,
    "Grouped GEMM can be wrong",
    "`grouped_matmul` takes another route",
    ((13, 7), (13, 8, 1)),
    low_level=LowLevel.WARNS,
    on=((10,), (11,)),
    number="6798616",
)

# cuBLASLt: MXFP8 and NVFP4.

MXFP8_HEURISTIC = _row(
    "mxfp8-heuristic",
    Effect.WRONG,
    "The heuristic's cache takes MXFP8 for the like product with tensor scales",
    "An unused attribute tells the two apart",
    ((12, 8), (12, 8, 4)),
    low_level=LowLevel.WARNS,
    on=((10,),),
)
NVFP4_ROWS = _row(
    "nvfp4-rows",
    Effect.WRONG,
    "NVFP4 can be wrong unless m is a multiple of 64",
    "The columns of the result are padded to that",
    ((12, 8), (13, 3)),
    low_level=LowLevel.WARNS,
    on=((10, 3),),
    number="CUB-9577",
)
NVFP4_STAGES = _row(
    "nvfp4-stages",
    Effect.WRONG,
    "Algorithm 66 can be wrong on NVFP4 with stages of 768 terms",
    "Stages of 256 terms, or another algorithm",
    ((13, 5, 1), (13, 6, 2)),
    ((13, 7), (13, 8)),
    low_level=LowLevel.REPAIRS,
    on=((10, 3), (10, 7)),
    number="CUB-10573",
)
NVFP4_D_SCALE = _row(
    "nvfp4-d-scale",
    Effect.WRONG,
    "Algorithm 66 ignores the scale of an NVFP4 result",
    "They never ask for such a result",
    ((13, 4), (13, 4, 1)),
    low_level=LowLevel.WARNS,
    on=((10,), (11,)),
    number="6059292",
)
NVFP4_BIAS = _row(
    "nvfp4-bias",
    Effect.ERROR,
    "Some products with a bias and an NVFP4 result have no algorithm",
    "They never ask for such a result",
    ((12, 8), (13, 7)),
    low_level=LowLevel.PASSES_ON,
    on=((12,),),
    number="CUB-10222",
)

# cuBLASLt: NVIDIA says too little for a way round.

INT8_SUMS = _row(
    "int8-sums",
    Effect.WRONG,
    "int8 to int32 may be wrong, and is supported with alpha and beta of 0 or 1 only",
    None,
    (OLDEST, (13, 0, 2)),
    low_level=LowLevel.WARNS,
    number="CUB-8874, CUB-8873",
)
GEFORCE_ACCESS = _row(
    "geforce-access",
    Effect.CRASH,
    "FP8 on GeForce, and 16-bit types on DGX Spark, may make an illegal access",
    None,
    (OLDEST, (13, 3)),
    low_level=LowLevel.WARNS,
    on=((12,),),
    number="5846563",
)
CLUSTER_LAUNCH = _row(
    "cluster-launch",
    Effect.CRASH,
    "FP8 and 16-bit products rarely fail to launch",
    None,
    ((12, 8), (12, 8, 4)),
    low_level=LowLevel.WARNS,
    on=((10,), (12,)),
    number="5124406",
)
HOPPER_SIGFPE = _row(
    "hopper-sigfpe",
    Effect.CRASH,
    "On some GPUs and under MIG, a product or the heuristic ends the process with SIGFPE",
    None,
    (OLDEST, (12, 4, 5)),
    low_level=LowLevel.WARNS,
    on=_HOPPER,
)

# cuSPARSELt.

SPARSE_FLOAT32_HANG = _row(
    "sparse-float32-hang",
    Effect.HANG,
    "It hangs when it plans a float32 product",
    "`compress` refuses float32",
    (OLDEST, (0, 10)),
    low_level=LowLevel.REFUSES,
    on=_HOPPER,
)
SPARSE_FLOAT16_TRAP = _row(
    "sparse-float16-trap",
    Effect.CRASH,
    "The float16 algorithms from id 36 on end the context, unless their own plan compressed the "
    "weight",
    "They are never run",
    ((0, 8), (0, 10)),
    low_level=LowLevel.REFUSES,
    on=_HOPPER,
    seen=True,
)
SPARSE_FLOAT16_PLANS = _row(
    "sparse-float16-plans",
    Effect.SLOW,
    "Listing the float16 algorithms from id 36 on costs each plan 0.4 s and 22 MB",
    "They are kept from being listed, up to 0.10",
    ((0, 8), UNFIXED),
    low_level=LowLevel.PASSES_ON,
    on=_HOPPER,
    seen=True,
)
SPARSE_OVERREAD = _row(
    "sparse-overread",
    Effect.CRASH,
    "8-bit kernels can read 1 KiB past the reported size of a compressed weight",
    "`compress` allocates 4 KiB more",
    low_level=LowLevel.WARNS,
    seen=True,
)
SPARSE_INT32 = _row(
    "sparse-int32",
    Effect.WRONG,
    "int32 results pass through float32, and so are not exact above 2^24",
    "k is added up in parts, and a kernel applies the epilogue",
    low_level=LowLevel.ARITHMETIC,
    seen=True,
)
SPARSE_FP8_SCALES = _row(
    "sparse-fp8-scales",
    Effect.WRONG,
    "The scale pointers of FP8 operands are accepted and ignored",
    "A kernel applies the scales",
    low_level=LowLevel.WARNS,
    seen=True,
)
SPARSE_PRUNE_INT8 = _row(
    "sparse-prune-int8",
    Effect.WRONG,
    "Pruning takes -128 for the smallest magnitude of int8",
    "`prune` works in float16",
    low_level=LowLevel.WARNS,
    seen=True,
)
SPARSE_PRUNE_NAN = _row(
    "sparse-prune-nan",
    Effect.WRONG,
    "Pruning can drop a NaN, and by tiles an infinity too",
    "`prune` has a large number ranked in their place",
    low_level=LowLevel.ARITHMETIC,
    seen=True,
)
SPARSE_VERDICT = _row(
    "sparse-verdict",
    Effect.WRONG,
    "A prune check writes 1 for an invalid pattern, and never the 0",
    "The verdict is zeroed first, on the same stream",
    low_level=LowLevel.ADDS_A_STEP,
    seen=True,
)
SPARSE_BATCH = _row(
    "sparse-batch",
    Effect.WRONG,
    "Compress2 compresses only the first matrix of a batch",
    "`compress` takes each matrix by itself",
    low_level=LowLevel.REFUSES,
    seen=True,
)
SPARSE_LATE_BIAS = _row(
    "sparse-late-bias",
    Effect.WRONG,
    "A bias that is first set after matmul_plan_init is ignored",
    "Plans are made with a bias",
    low_level=LowLevel.REFUSES,
    seen=True,
)
SPARSE_SCALAR_BETA = _row(
    "sparse-scalar-beta",
    Effect.WRONG,
    "Beside an alpha vector, a scalar beta counts as 0",
    "A kernel applies the epilogue",
    low_level=LowLevel.REFUSES,
    seen=True,
)
