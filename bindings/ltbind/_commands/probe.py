"""What is installed, which functions and features it has, and what is wrong with it."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NotRequired, TypedDict

from ltbind._commands import diagnosis, gpus
from ltbind._library import __version__
from ltbind._library.errors import LibraryNotFoundError, nearest
from ltbind._library.libraries import Library, cublaslt, cuda, cusparse, cusparselt, nvrtc
from ltbind._library.loading import dotted

LIBRARIES = {"cublasLt": cublaslt, "cusparseLt": cusparselt}
_PARTS = {**LIBRARIES, "nvrtc": nvrtc, "driver": cuda}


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

    version: str
    libraries: dict[str, LibraryReport]
    nvrtc: LibraryReport
    driver: LibraryReport
    gpus: list[gpus.Gpu]
    problems: list[diagnosis.Problem]


def probe() -> Report:
    """Describe the installed libraries and the GPUs, and list problems with their cures.

    It needs no GPU and starts no CUDA context, and a child forked afterwards can use the GPU.
    """
    located = {library: _locate(library) for library in _PARTS.values()}
    devices, failure = gpus.find() if located[cuda]["found"] else ([], None)
    tried = {library: report["tried"] for library, report in located.items()}
    present = [library for library, report in located.items() if report["found"]]
    if cublaslt._epoch.covers:  # an emulation compiles nothing
        del tried[nvrtc]
        present = [library for library in present if library is not nvrtc]
    return {
        "version": __version__,
        "libraries": {name: _with_contents(x, located[x]) for name, x in LIBRARIES.items()},
        "nvrtc": located[nvrtc],
        "driver": located[cuda],
        "gpus": devices,
        "problems": diagnosis.problems(tried, present, devices, failure),
    }


def requirement(name: str) -> Callable[[Report], bool]:
    """What tests a name given to `--require`; ValueError if it is unknown."""
    tests: dict[str, Callable[[Report], bool]] = {
        known: partial(_has, library, known)
        for library in (cusparse, cusparselt, cublaslt)
        for known in library._names
    }
    tests |= {part: partial(_is_found, part) for part in _PARTS} | {"gpu": _can_multiply}
    if name not in tests:
        raise ValueError(
            f"{name!r} is not a C name, lt.name, splt.name or feature that ltbind knows, nor gpu, "
            f"{', '.join(_PARTS)}.{nearest(name, tests)}"
        )
    return tests[name]


def _has(library: Library, name: str, report: Report) -> bool:
    return library.has(name)


def _is_found(part: str, report: Report) -> bool:
    return _parts(report)[part]["found"]


def _can_multiply(report: Report) -> bool:
    runs = (
        _is_found("cublasLt", report) and report["gpus"] and cublaslt.version[0] <= cuda.version[0]
    )
    return bool(runs) and not all(map(diagnosis.misfit, report["gpus"]))


def _parts(report: Report) -> dict[str, LibraryReport]:
    return {**report["libraries"], "nvrtc": report["nvrtc"], "driver": report["driver"]}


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


def _with_contents(library: Library, report: LibraryReport) -> LibraryReport:
    if report["found"]:
        report["symbols"] = {name: library.has(name) for name in sorted(library._facts.EXPORTS)}
        report["features"] = {name: library.has(name) for name in library._features}
    return report


def lines(report: Report) -> Iterator[str]:
    """The report as text."""
    yield f"ltbind {report['version']}"
    for name, part in _parts(report).items():
        yield ""
        yield from _library_lines(name, _PARTS[name], part)
    for gpu in report["gpus"]:
        yield "  GPU {index}: {name}, compute capability {capability}".format(**gpu)
    yield "\nProblems:" if report["problems"] else "\nNo problems found."
    for problem in report["problems"]:
        yield "  - {what}.\n    {cure}.".format(**problem)


def _library_lines(name: str, library: Library, report: LibraryReport) -> Iterator[str]:
    if not report["found"]:
        yield f"{name}: not found"
        yield from (f"  tried {place}" for place in report["tried"])
        return
    yield f"{name}{' for CUDA' if library is cuda else ''} {report['version']}"
    yield f"  {report['path']} (found by {report['via']})"
    if symbols := report.get("symbols"):
        yield f"  functions: {sum(symbols.values())} of {len(symbols)}"
        yield from (f"    no   {symbol}" for symbol, present in symbols.items() if not present)
    if features := report.get("features"):
        yield "  features:"
        for feature, present in features.items():
            summary = library._features[feature].summary
            yield f"    {'yes' if present else 'no ':3}  {feature:24}{summary}"
