"""A run as Markdown and as a plot."""

from pathlib import Path
from typing import Any

from benchmarks.results import Ratio, Run, Timing
from scripts import pages

Grid = dict[tuple[str, str], list[Ratio]]  # the cells of each (title, peer)

_FASTER, _SLOWER = "#1e8449", "#c0392b"
_SPEED = "ltbind's speed relative to the peer: larger is faster"


def summary(run: Run, targets: bool) -> str:
    """The setting, the grids and the other ratios. With `targets`, each one's must and aim too."""
    parts = [
        "## " + ",".join(run.setting["Machine"].split(",")[:2]),
        "; ".join(f"{name}: {value}" for name, value in run.setting.items()) + ".",
        *(f"**Section {name} is incomplete:** {error}" for name, error in run.failures.items()),
        *(f"### {name}\n\n{_grid(grid, targets)}" for name, grid in _grids(run).items()),
    ]
    for heading, headline in (("Against the strongest peer", True), ("Other comparisons", False)):
        if ratios := [r for r in run.ratios if not r.grid and r.headline == headline]:
            parts.append(f"### {heading}\n\n{_table(ratios, targets)}")
    return "\n\n".join(parts)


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
    """A panel for each grid, and below them a line for each headline."""
    from matplotlib.figure import Figure

    grids = [*_grids(run).items()]
    headlines = [r for r in run.ratios if r.headline and r.by_shape]
    pairs = [grids[i : i + 2] for i in range(0, len(grids), 2)]
    heights = [3.8] * len(pairs) + [1 + 0.25 * len(headlines)] * bool(headlines) or [1]
    figure = Figure(figsize=(11, 0.6 + sum(heights)), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.15)  # or the labels at the left edge are cut
    figure.suptitle(f"{_SPEED}\n{run.setting['Machine']}", fontsize=10)
    bands = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    for band, pair in zip(bands, pairs, strict=False):
        for axes, (name, grid) in zip(band.subplots(1, 2), pair, strict=False):
            _plot_grid(axes, name, grid)
        for unused in band.axes[len(pair) :]:
            unused.set_axis_off()
    if headlines:
        _plot_headlines(bands[-1].subplots(), headlines[::-1])
    figure.savefig(path, dpi=100)


def _grids(run: Run) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    for r in run.ratios:
        if r.grid:
            grids.setdefault(r.grid, {}).setdefault((r.title, r.peer), []).append(r)
    return grids


def _row_counts(grid: Grid) -> list[int]:
    return sorted({r.rows for line in grid.values() for r in line if r.rows})


def _grid(grid: Grid, targets: bool) -> str:
    counts, lines = _row_counts(grid), []
    for names, ratios in grid.items():
        cells = {r.rows: _cell(r, targets) for r in ratios}
        lines.append([*names, *(cells.get(m, "") for m in counts)])
    return pages.table(["Work", "Peer", *(f"{m:,} row{'s' * (m > 1)}" for m in counts)], lines)


def _cell(r: Ratio, targets: bool) -> str:
    goals = [f"{name} {goal:g}" for name, goal in (("must", r.must), ("aim", r.aim)) if goal]
    if r.mean is None:
        return r.verdict
    return f"{r.mean:.2f}" + f" ({', '.join(goals)}: {r.verdict})" * bool(targets and goals)


def _table(ratios: list[Ratio], targets: bool) -> str:
    header, lines = ["Work", "Peer", "Ratio", "Range"], [_line(r) for r in ratios]
    if targets:
        header += ["Must", "Aim", "Result"]
        for line, r in zip(lines, ratios, strict=True):
            line += [*(f"{goal:g}" if goal else "" for goal in (r.must, r.aim)), r.verdict]
    return pages.table(header, lines)


def _line(r: Ratio) -> list[str]:
    mean = "" if r.mean is None else f"{r.mean:.3f}" if r.mean < 1.2 else f"{r.mean:.2f}"
    spread = f"{min(r.by_shape):.2f} to {max(r.by_shape):.2f}" if len(r.by_shape) > 1 else ""
    return [r.title, r.peer, mean, spread]


def _times(timing: Timing) -> list[str]:
    shape = ", ".join(map(str, timing.shape))
    return [timing.work, shape, *(f"{us:.1f}" for us in timing.times.values())]


def _label(title: str, peer: str) -> str:
    return f"{title}, against {peer}".replace("`", "")


def _plot_grid(axes: Any, name: str, grid: Grid) -> None:
    counts = _row_counts(grid)
    for names, ratios in grid.items():
        means = {r.rows: r.mean for r in ratios}
        axes.plot([means.get(m) for m in counts], marker="o", label=_label(*names))
    axes.axhspan(0, 1, color=_SLOWER, alpha=0.07)
    axes.annotate("ltbind is slower", (0.02, 0.04), xycoords="axes fraction", color=_SLOWER)
    axes.axhline(1, color="0.4", linewidth=1)
    axes.set_ylim(0, max(axes.get_ylim()[1], 1.25))
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_xticks(range(len(counts)), [f"{m:,}" for m in counts])
    axes.set(xlabel="Rows", ylabel="Faster →")
    axes.set_title(name.replace("`", ""), fontsize=9)
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), fontsize=7, frameon=False)


def _plot_headlines(axes: Any, ratios: list[Ratio]) -> None:
    for line, r in enumerate(ratios):
        shapes = axes.scatter(r.by_shape, [line] * len(r.by_shape), 9, "0.7")
        axes.scatter(r.mean, line, 36, _FASTER if (r.mean or 0) >= 1 else _SLOWER)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.set_xscale("log", base=2)
    left, right = axes.get_xlim()
    axes.set_xlim(min(left, 0.5), max(right, 2))
    axes.axvspan(axes.get_xlim()[0], 1, color=_SLOWER, alpha=0.07)
    axes.xaxis.set_major_formatter("{x:g}x")
    labels = [f"{_label(r.title, r.peer)}: {r.mean:.2f}x" for r in ratios]
    axes.set_yticks(range(len(ratios)), labels, fontsize=8)
    axes.set_xlabel("← ltbind is slower", loc="left", color=_SLOWER)
    axes.annotate(
        "ltbind is faster →",
        (1, 0),
        xycoords=("axes fraction", axes.xaxis.label),
        ha="right",
        va="bottom",
        color=_FASTER,
    )
    axes.legend([shapes], ["one shape"], fontsize=7)
