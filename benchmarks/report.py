"""A run as Markdown and as a plot."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import Ratio, Run, Timing
from scripts import pages

EXPERTS_GRID = "A layer of experts, GPU time"

_FASTER, _SLOWER = "#1e8449", "#c0392b"
_SPEED = "ltbind's speed relative to the peer: larger is faster"


class Row(NamedTuple):
    """Names a line of a table."""

    title: str
    peer: str

    @classmethod
    def of(cls, ratio: Ratio) -> "Row":
        return cls(ratio.title, ratio.peer)


Grid = dict[Row, list[Ratio]]  # the cells of each line


def machine_name(run: Run) -> str:
    """The card and the release of cuBLASLt."""
    return ",".join(run.setting["Machine"].split(",")[:2])


def setting(run: Run) -> str:
    return "; ".join(f"{name}: {value}" for name, value in run.setting.items()) + "."


def summary(run: Run) -> str:
    """The setting, the grids and the other ratios, each with its must and aim."""
    parts = [f"## {machine_name(run)}", setting(run)]
    for name, error in run.failures.items():
        parts.append(f"**Section {name} is incomplete:** {error}")
    parts += grid_tables(run.ratios, targets=True)
    single = [ratio for ratio in run.ratios if not ratio.grid]
    by_heading = {
        "Against the strongest peer": [ratio for ratio in single if ratio.headline],
        "Other comparisons": [ratio for ratio in single if not ratio.headline],
    }
    for heading, ratios in by_heading.items():
        if ratios:
            parts.append(f"### {heading}\n\n{table(ratios, targets=True)}")
    return "\n\n".join(parts)


def grid_tables(ratios: Iterable[Ratio], *, targets: bool) -> list[str]:
    """A heading and a table for each grid among these ratios."""
    return [
        f"### {name}\n\n{_grid_table(grid, targets=targets)}"
        for name, grid in _grids(ratios).items()
    ]


def table(ratios: Iterable[Ratio], *, targets: bool) -> str:
    """A line for each ratio. With `targets`, its must, aim and verdict too."""
    header = ["Work", "Peer", "Ratio", "Range"]
    if targets:
        header += ["Must", "Aim", "Result"]
    lines = []
    for ratio in ratios:
        line = [ratio.title, ratio.peer, _mean(ratio), _range(ratio)]
        if targets:
            line += [_target(ratio.must), _target(ratio.aim), ratio.verdict]
        lines.append(line)
    return pages.table(header, lines)


def rates(timings: Iterable[Timing]) -> str:
    """For times that are those of one token, at a batch size."""
    lines = []
    for work, (batch,), times in timings:
        ours, peer = 1e6 / times["ltbind"], 1e6 / times["bf16"]
        lines.append([work, str(batch), f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.2f}"])
    return pages.table(["Tokens a second", "Batch", '`"fp8"`', "bf16", "Ratio"], lines)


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

    grids = list(_grids(run.ratios).items())
    headlines = [ratio for ratio in run.ratios if ratio.headline and ratio.by_shape]
    pairs = [grids[i : i + 2] for i in range(0, len(grids), 2)]
    heights = [3.8] * len(pairs)  # in inches
    if headlines or not pairs:
        heights.append(1 + 0.25 * len(headlines))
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


def _grids(ratios: Iterable[Ratio]) -> dict[str, Grid]:
    grids: dict[str, Grid] = {}
    for ratio in ratios:
        if ratio.grid:
            grids.setdefault(ratio.grid, {}).setdefault(Row.of(ratio), []).append(ratio)
    return grids


def _row_counts(grid: Grid) -> list[int]:
    return sorted({ratio.rows for line in grid.values() for ratio in line if ratio.rows})


def _grid_table(grid: Grid, *, targets: bool) -> str:
    counts = _row_counts(grid)
    columns = ["1 row" if m == 1 else f"{m:,} rows" for m in counts]
    lines = []
    for row, ratios in grid.items():
        cells = {ratio.rows: _cell(ratio, targets=targets) for ratio in ratios}
        lines.append([row.title, row.peer] + [cells.get(m, "") for m in counts])
    return pages.table(["Work", "Peer", *columns], lines)


def _cell(ratio: Ratio, *, targets: bool) -> str:
    if ratio.mean is None:
        return ratio.verdict
    by_name = {"must": ratio.must, "aim": ratio.aim}
    goals = [f"{name} {goal:g}" for name, goal in by_name.items() if goal]
    if targets and goals:
        return f"{ratio.mean:.2f} ({', '.join(goals)}: {ratio.verdict})"
    return f"{ratio.mean:.2f}"


def _mean(ratio: Ratio) -> str:
    if ratio.mean is None:
        return ""
    return f"{ratio.mean:.3f}" if ratio.mean < 1.2 else f"{ratio.mean:.2f}"


def _range(ratio: Ratio) -> str:
    if len(ratio.by_shape) < 2:
        return ""
    return f"{min(ratio.by_shape):.2f} to {max(ratio.by_shape):.2f}"


def _target(goal: float | None) -> str:
    return f"{goal:g}" if goal else ""


def _times(timing: Timing) -> list[str]:
    shape = ", ".join(map(str, timing.shape))
    return [timing.work, shape, *(f"{us:.1f}" for us in timing.times.values())]


def _label(row: Row) -> str:
    return f"{row.title}, against {row.peer}".replace("`", "")


def _plot_grid(axes: Any, name: str, grid: Grid) -> None:
    """A curve over the row counts for each line of the grid."""
    counts = _row_counts(grid)
    for row, ratios in grid.items():
        means = {ratio.rows: ratio.mean for ratio in ratios}
        axes.plot([means.get(m) for m in counts], marker="o", label=_label(row))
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
    """A line for each ratio, with a dot for each shape and a large one for the mean."""
    for line, ratio in enumerate(ratios):
        shapes = axes.scatter(ratio.by_shape, [line] * len(ratio.by_shape), s=9, c="0.7")
        axes.scatter(ratio.mean, line, s=36, c=_FASTER if (ratio.mean or 0) >= 1 else _SLOWER)
    axes.axvline(1, color="0.4", linewidth=1)
    axes.grid(axis="y", color="0.92")
    axes.set_axisbelow(True)
    axes.set_xscale("log", base=2)
    left, right = axes.get_xlim()
    axes.set_xlim(min(left, 0.5), max(right, 2))
    axes.axvspan(axes.get_xlim()[0], 1, color=_SLOWER, alpha=0.07)
    axes.xaxis.set_major_formatter("{x:g}x")
    labels = [f"{_label(Row.of(ratio))}: {ratio.mean:.2f}x" for ratio in ratios]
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
    if any(len(ratio.by_shape) > 1 for ratio in ratios):
        axes.legend([shapes], ["one shape"], fontsize=7)
