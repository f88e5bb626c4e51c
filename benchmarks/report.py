"""A run as Markdown and as a plot."""

from pathlib import Path

from benchmarks.results import Ratio, Run, Timing
from scripts import pages

_COLOURS = {
    "missed": "#c0392b",
    "below aim": "#b9770e",
    "must met": "#2471a3",
    "aim met": "#1e8449",
}


def summary(run: Run) -> str:
    """The setting, the ratios that have a target, and the others."""
    header = ["Work", "Peer", "Ratio", "Range"]
    targets = [
        [*_cells(r), *(f"{goal:g}" if goal else "" for goal in (r.must, r.aim)), r.verdict]
        for r in run.ratios
        if r.must or r.aim
    ]
    others = [_cells(r) for r in run.ratios if not (r.must or r.aim)]
    parts = [
        "; ".join(f"{name}: {value}" for name, value in run.setting.items()) + ".",
        *(f"**Section {name} stopped early:** {error}" for name, error in run.failures.items()),
        targets and pages.table([*header, "Must", "Aim", "Result"], targets),
        others and "Without a target:\n\n" + pages.table(header, others),
    ]
    return "\n\n".join(part for part in parts if part)


def details(run: Run) -> str:
    """Every time, in one table for each set of contenders."""
    groups: dict[tuple[str, ...], list[Timing]] = {}
    for timing in run.timings:
        groups.setdefault(tuple(timing.times), []).append(timing)
    return "\n\n".join(
        pages.table(["Work", "Shape", *(f"{name}, µs" for name in names)], map(_times, timings))
        for names, timings in groups.items()
    )


def plot(run: Run, path: Path) -> None:
    """One row for each ratio that has a target."""
    from matplotlib.figure import Figure

    ratios = [r for r in reversed(run.ratios) if r.by_shape and (r.must or r.aim)]
    figure = Figure(figsize=(10, 1.4 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.axvline(1, color="0.6", linewidth=1)
    marks = {}
    for row, r in enumerate(ratios):
        marks["one shape"] = axes.scatter(r.by_shape, [row] * len(r.by_shape), 9, "0.7")
        for name, goal, offset, marker in (("must", r.must, -0.3, "^"), ("aim", r.aim, 0.3, "v")):
            if goal:
                marks[name] = axes.scatter(goal, row + offset, 14, "black", marker=marker)
        marks[f"mean: {r.verdict}"] = axes.scatter(r.mean, row, 36, _COLOURS[r.verdict])
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    labels = [f"{r.title} / {r.peer}: {r.mean:.2f}".replace("`", "") for r in ratios]
    axes.set_yticks(range(len(ratios)), labels, fontsize=8)
    axes.set_xlabel("The peer's time over ltbind's")
    axes.set_title(run.setting["Machine"], fontsize=8)
    figure.legend(marks.values(), marks.keys(), loc="outside lower right", ncols=7, fontsize=8)
    figure.savefig(path, dpi=100)


def _cells(r: Ratio) -> list[str]:
    mean = "" if r.mean is None else f"{r.mean:.3f}" if r.mean < 1.2 else f"{r.mean:.2f}"
    spread = f"{min(r.by_shape):.2f} to {max(r.by_shape):.2f}" if len(r.by_shape) > 1 else ""
    return [r.title, r.peer, mean, spread]


def _times(timing: Timing) -> list[str]:
    shape = ", ".join(map(str, timing.shape))
    return [timing.work, shape, *(f"{us:.1f}" for us in timing.times.values())]
