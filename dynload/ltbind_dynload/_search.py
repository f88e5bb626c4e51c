"""The order in which places are searched for a library."""

import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

_PROCESS = "this process"
_TOOLKIT_FOLDERS = (("CONDA_PREFIX", "lib"), ("CUDA_PATH", "lib64"), ("CUDA_HOME", "lib64"))


class Spec(NamedTuple):
    """How to recognise a library and where to look for it."""

    sonames: tuple[str, ...]
    """File names, the preferred one first."""
    anchor: str
    """A symbol that every release exports."""
    variable: str | None = None
    """The environment variable that overrides the search."""
    pathfinder_name: str | None = None
    """The library's name in cuda-pathfinder; None skips that step and the toolkit folders."""
    wheel_folders: tuple[str, ...] = ()
    """Folders below the entries of `sys.path`."""


class Found(NamedTuple):
    """An open library. It is never closed."""

    library: Any
    """A `ctypes.CDLL`; naming the type would slow the import down."""
    path: str
    via: str
    """The step of the search that found it."""
    tried: tuple[str, ...]
    """The places on disk that came before it, each with the reason why it did not serve."""


class NotFoundError(OSError):
    """No place had the library. `overridden` says that only the override was tried."""

    def __init__(self, tried: tuple[str, ...], overridden: bool) -> None:
        super().__init__()
        self.args = (tried, overridden)
        self.tried = tried
        self.overridden = overridden

    def __str__(self) -> str:
        return "; ".join(self.tried)


class _Place(NamedTuple):
    via: str
    name: str
    load: bool = True


def find(spec: Spec) -> Found:
    """Open the library at the first place that has it, or raise NotFoundError."""
    if sys.platform != "linux":
        raise NotFoundError((f"nothing: libraries are loaded on Linux, not {sys.platform}",), False)
    from ltbind_dynload._open import open_library  # ctypes is not needed before the first use

    tried: list[str] = []
    value = os.environ.get(spec.variable, "").strip() if spec.variable else ""
    for place in _override(spec, value, tried) if value else _usual_places(spec, tried):
        try:
            library, path = open_library(place.name, spec.anchor, load=place.load)
        except OSError as error:
            tried.append(f"{place.via}: {place.name}: {error}")
        else:
            notable = tuple(entry for entry in tried if not entry.startswith(_PROCESS))
            return Found(library, path, place.via, notable)
    raise NotFoundError(tuple(tried), bool(value))


def _override(spec: Spec, value: str, tried: list[str]) -> list[_Place]:
    via, path = str(spec.variable), os.path.abspath(os.path.expanduser(value))
    if not os.path.isdir(path):
        return [_Place(via, path)]
    below = [os.path.join(path, "lib64"), os.path.join(path, "lib")]
    folders = [path, *filter(os.path.isdir, below)]
    return _in_folders(spec, via, folders, tried)[:1]


def _usual_places(spec: Spec, tried: list[str]) -> Iterator[_Place]:
    for soname in spec.sonames:
        yield _Place(_PROCESS, soname, load=False)
    if spec.pathfinder_name:
        yield from _pathfinder(spec.pathfinder_name, tried)
    if spec.wheel_folders:
        roots = [os.path.abspath(root) for root in sys.path if os.path.isdir(root)]
        wheels = [os.path.join(root, folder) for root in roots for folder in spec.wheel_folders]
        present = [folder for folder in wheels if os.path.isdir(folder)]
        if not present:
            tried.append(f"wheels: no {' or '.join(spec.wheel_folders)} in {', '.join(roots)}")
        yield from _in_folders(spec, "wheels", present, tried)
    for soname in spec.sonames:
        yield _Place("system loader", soname)
    for variable, folder in _TOOLKIT_FOLDERS if spec.pathfinder_name else ():
        if root := os.environ.get(variable):
            yield from _in_folders(spec, variable, [os.path.join(root, folder)], tried)


def _pathfinder(name: str, tried: list[str]) -> Iterator[_Place]:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib  # slow to import

        path = load_nvidia_dynamic_lib(name).abs_path
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        tried.append("cuda-pathfinder: " + str(error).partition("\n")[0])
    else:
        if path:
            yield _Place("cuda-pathfinder", path)


def _in_folders(spec: Spec, via: str, folders: list[str], tried: list[str]) -> list[_Place]:
    """The library's files in these folders: sonames first, then longer and shorter names."""
    import glob

    stem = spec.sonames[0].partition(".so")[0] + ".so"
    patterns = [*spec.sonames, stem + ".[0-9]*", stem]
    paths = dict.fromkeys(
        path
        for folder in folders
        for pattern in patterns
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), pattern)), reverse=True)
    )
    if not paths:
        tried.extend(f"{via}: {folder}: no {stem}* in it" for folder in folders)
    return [_Place(via, path) for path in paths]
