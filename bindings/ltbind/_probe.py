"""What is installed, and which functions and features it has."""

from typing import NotRequired, TypedDict

from ltbind._errors import LibraryNotFoundError
from ltbind._libraries import Library, cublaslt, cuda, cusparse, cusparselt
from ltbind._loading import dotted
from ltbind._suggest import nearest

LIBRARIES = {"cublasLt": cublaslt, "cusparseLt": cusparselt}


class LibraryReport(TypedDict):
    """One library. An absent one has only `found` and `tried`."""

    found: bool
    path: NotRequired[str]
    version: NotRequired[str]
    via: NotRequired[str]
    tried: list[str]
    symbols: NotRequired[dict[str, bool]]
    features: NotRequired[dict[str, bool]]


class Report(TypedDict):
    """The result of `probe()`."""

    libraries: dict[str, LibraryReport]
    driver: LibraryReport


def probe() -> Report:
    """Describe the installed libraries. Needs no GPU, and starts no CUDA context."""
    libraries = {name: _with_contents(library) for name, library in LIBRARIES.items()}
    return {"libraries": libraries, "driver": _locate(cuda)}


def provider(name: str) -> Library:
    """The library whose `has(name)` answers a requirement; ValueError if there is none."""
    known = {known: lib for lib in (cusparse, cusparselt, cublaslt) for known in lib._names}
    if name not in known:
        raise ValueError(
            f"{name!r} is not a C name, lt.name, splt.name or feature that ltbind knows."
            + nearest(name, known)
        )
    return known[name]


def _locate(library: Library) -> LibraryReport:
    try:
        opened = library._epoch.opened
    except LibraryNotFoundError as error:
        return {"found": False, "tried": list(error.tried)}
    return {
        "found": True,
        "path": opened.path,
        "version": dotted(opened.version),
        "via": opened.via,
        "tried": list(opened.tried),
    }


def _with_contents(library: Library) -> LibraryReport:
    report = _locate(library)
    if report["found"]:
        report["symbols"] = {name: library.has(name) for name in sorted(library._facts.EXPORTS)}
        report["features"] = {name: library.has(name) for name in library._features}
    return report
