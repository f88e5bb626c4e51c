"""Open one of NVIDIA's libraries: where it lives, which version it is, and what to say if not."""

from typing import NamedTuple

from ltbind._errors import LibraryNotFoundError
from ltbind_dynload import Found, NotFoundError, Spec, find

Version = tuple[int, int, int]


class Source(NamedTuple):
    """One library, as data."""

    key: str
    title: str
    face: str
    """The module that has its functions."""
    spec: Spec
    cure: str
    pinned: bool = False
    """Whether the generated declarations hold only for the releases in the manifest."""


def _install(wheel_13: str, wheel_12: str) -> str:
    return (
        "Install it with `pip install '.[cu13]'` in your checkout of ltbind ('.[cu12]' for CUDA "
        f"12), or alone with `pip install {wheel_13}` ({wheel_12} for CUDA 12)"
    )


CUBLASLT = Source(
    "cublaslt",
    "cuBLASLt",
    "lt",
    Spec(
        sonames=("libcublasLt.so.13", "libcublasLt.so.12", "libcublasLt.so.11"),
        anchor="cublasLtGetProperty",
        variable="LTBIND_CUBLASLT",
        pathfinder_name="cublasLt",
        wheel_folders=("nvidia/cu13/lib", "nvidia/cublas/lib", "torch/lib"),
    ),
    _install("nvidia-cublas", "nvidia-cublas-cu12"),
    pinned=True,
)
CUSPARSELT = Source(
    "cusparselt",
    "cuSPARSELt",
    "splt",
    Spec(
        sonames=("libcusparseLt.so.0",),
        anchor="cusparseLtGetProperty",
        variable="LTBIND_CUSPARSELT",
        pathfinder_name="cusparseLt",
        wheel_folders=("nvidia/cusparselt/lib", "cusparselt/lib", "torch/lib"),
    ),
    _install("nvidia-cusparselt-cu13", "nvidia-cusparselt-cu12"),
    pinned=True,
)
CUSPARSE = Source(
    "cusparse",
    "cuSPARSE",
    "splt",
    Spec(
        sonames=("libcusparse.so.12", "libcusparse.so.11"),
        anchor="cusparseGetProperty",
        variable="LTBIND_CUSPARSE",
        pathfinder_name="cusparse",
        wheel_folders=("nvidia/cu13/lib", "nvidia/cusparse/lib"),
    ),
    "Only cusparseGetErrorString needs it. Install it with `pip install nvidia-cusparse` "
    "(nvidia-cusparse-cu12 for CUDA 12)",
)
CUDA = Source(
    "cuda",
    "The NVIDIA driver",
    "_cuda",
    Spec(sonames=("libcuda.so.1",), anchor="cuDriverGetVersion"),
    "Computing needs an NVIDIA GPU and its driver, which pip cannot install. Check that "
    "`nvidia-smi` runs; a container needs `--gpus all`. The probe, cuBLASLt's descriptors and "
    "ltbind.testing.emulate() work without a driver",
)


def dotted(version: tuple[int, ...]) -> str:
    """(13, 1, 0) as "13.1.0"."""
    return ".".join(map(str, version))


def load(source: Source, oldest: Version) -> tuple[Found, Version]:
    """Find and open the library and ask for its version, or raise LibraryNotFoundError."""
    try:
        found = find(source.spec)
    except NotFoundError as error:
        raise _not_found(source, "was not found", error.tried, error.overridden) from None
    version = _version(source, found)
    if version is None:
        problem = "does not report its version"
    elif source.pinned and version < oldest:
        problem = f"{dotted(version)} is too old: ltbind needs {dotted(oldest)} or newer"
    else:
        return found, version
    tried = (*found.tried, f"{found.via}: {found.path}: {problem}")
    raise _not_found(source, problem, tried, found.via == source.spec.variable)


def _version(source: Source, found: Found) -> Version | None:
    import ctypes

    query, value = found.library[source.spec.anchor], ctypes.c_int()
    if source.key == "cuda":  # 1000 * major + 10 * minor; a stub of the driver fails here
        failed = query(ctypes.byref(value))
        return None if failed else (value.value // 1000, value.value % 1000 // 10, 0)
    parts = []
    for major_minor_patch in range(3):
        if query(major_minor_patch, ctypes.byref(value)):
            return None
        parts.append(value.value)
    return parts[0], parts[1], parts[2]


def _not_found(
    source: Source, problem: str, tried: tuple[str, ...], overridden: bool
) -> LibraryNotFoundError:
    variable, cure = source.spec.variable, source.cure
    if overridden:
        cure = (
            f"{variable} is set, so no other place was searched. Point it at "
            f"{source.spec.sonames[0]} or the like, or at its folder, or unset it. {cure}"
        )
    elif variable:
        cure += f", or set {variable} to its file or folder"
    places = "".join(f"\n  {place}" for place in tried)
    return LibraryNotFoundError(f"{source.title} {problem}. Tried:{places}\n{cure}.", tried)
