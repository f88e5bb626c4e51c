"""Measure ltbind and its peers in one run, and write tables and a plot."""

import argparse
import os
import platform
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path

from benchmarks import manual, report
from benchmarks.results import Comparison, Run, Section, Timing, merged, ratio
from scripts import pages

SECTIONS = (
    "fp8_training",
    "sizes",
    "models",
    "generate",
    "grouped",
    "experts",
    "quantised",
    "microscaled",
    "quantize",
    "older_gpus",
    "torchao",
    "deepgemm",
    "host",
    "rows",
    "low_level",
    "dense",
    "layers",
    "training",
    "operators",
    "faults",
    "sparse",
    "humming",  # last, since a fault in its kernels would end every later section
)


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; default: all")
    parser.add_argument("--out", type=Path, default=Path(".cache/benchmarks"), help="a folder")
    parser.add_argument("--budget", type=float, default=0.25, help="seconds to tune each shape")
    parser.add_argument(
        "--load",
        type=Path,
        nargs="+",
        help="report these results.json files instead of measuring. Those of one machine are "
        "merged, and a later section replaces an earlier one. The first machine is plotted.",
    )
    parser.add_argument("--docs", action="store_true", help="also update the manual and README")
    options = parser.parse_args(arguments)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}. Choose from {', '.join(SECTIONS)}.")
    return options


def main(arguments: list[str] | None = None) -> int:
    """Measure or load, and report. It fails if a section has failed."""
    options = _parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    if options.load:
        runs = merged((Run.from_json(path.read_text("utf-8")) for path in options.load), SECTIONS)
    else:
        run = Run(_prepare(options.budget), sections={})
        runs = [run]
        for _ in measure(run, options.sections or SECTIONS, options.budget):
            (options.out / "results.json").write_text(run.to_json(), encoding="utf-8")
            import_module("torch").cuda.empty_cache()  # a capture cannot reclaim cached memory
    print("\n\n".join(report.summary(run) for run in runs))
    full = [f"{report.summary(run)}\n\n{report.details(run)}\n" for run in runs]
    (options.out / "results.md").write_text("\n".join(full), "utf-8")
    report.plot(runs[0], options.out / "results.png")
    if options.docs:
        manual.update(runs)
        manual.plot()
    return 1 if any(run.failures for run in runs) else 0


def measure(run: Run, sections: Iterable[str], budget_s: float) -> Iterator[str]:
    """Add each section to `run`, and yield its name. One that fails keeps what it has measured."""
    for name in sections:
        start = time.monotonic()
        comparisons: Iterable[Comparison] = ()
        timings: list[Timing] = []
        failure = None
        try:
            section = import_module(f"benchmarks.{name}")
            comparisons = section.COMPARISONS
            for timing in section.measure(budget_s):
                timings.append(timing)
        except Exception as error:
            traceback.print_exc()
            failure = f"{type(error).__name__}: {error}".splitlines()[0]
        ratios = [ratio(comparison, timings) for comparison in comparisons]
        run.sections[name] = Section(ratios, timings, failure)
        print(f"{name}: {time.monotonic() - start:.1f} s", file=sys.stderr)
        yield name


def _prepare(budget_s: float) -> dict[str, str]:
    """Set up the process, and describe it."""
    os.environ["LTBIND_TUNING_STORE"] = "off"  # every run makes its own searches
    os.environ.setdefault("CUBLASLT_WORKSPACE_SIZE", "32768")  # in KiB: PyTorch gets as much as we
    try:
        import torch
    except ImportError:
        sys.exit("The benchmarks need PyTorch, CuPy, nvmath-python and matplotlib.")
    torch.manual_seed(0)
    return {
        "Machine": pages.machine(),
        "Python": platform.python_version(),
        "tuning": f"{budget_s:g} s for each shape",
    }


if __name__ == "__main__":
    sys.exit(main())
