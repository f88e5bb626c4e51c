"""Write runs into the manual: the tables and plot of docs/performance.md, and the README's figures.

The page is the only record of earlier runs, so it is read back and merged with the new ones.
"""

import re
import sys
from collections.abc import Sequence
from typing import NamedTuple

from benchmarks import report
from benchmarks.report import EXPERTS_GRID, Row
from benchmarks.results import Ratio, Run, Section
from scripts import pages

# The benchmark's sections in the page's order: the binding, arrays, models. Each has the heading
# of its ratios that are in no grid. A grid brings its own.
HEADINGS = {
    "low_level": "The low level",
    "faults": "The ways round known faults",
    "host": "Host time of a product",
    "rows": "Changing row counts",
    "dense": "Dense products",
    "layers": "Odd sizes and scaled int8",
    "quantised": "Quantised layers",
    "older_gpus": "The routes of older GPUs",
    "torchao": "Host time of an FP8 layer",
    "deepgemm": "Beside DeepGEMM",
    "quantize": "Quantising",
    "sparse": "2:4 products",
    "grouped": "Grouped products",
    "experts": "Experts",
    "humming": "Beside Humming",
    "microscaled": "MXFP8, MXFP4 and NVFP4",
    "training": "Training epilogues",
    "operators": "Embedding and convolution",
    "models": "A model in FP8",
    "generate": "Generating text",
    "sizes": "Square layers",
    "fp8_training": "Training in FP8",
}


# These repeat another row at a second size or against a weaker peer. The page shows one only if
# ltbind loses it.
_REPEATS = {
    Row("Host time at 64³, `matmul(a, b)`", "torch.mm"),
    Row("Host time at 64³, `Linear` with bias", "F.linear"),
    Row("Host time at 64³, bound `run()`", "torch.mm(out=)"),
    Row("Host time at 64³, `run()` on a side stream", "torch.mm(out=)"),
    Row("GPU time, untuned bf16 4096³", "torch.mm"),
    Row("GPU time, only ours tuned, batch-invariant bf16, m ≥ 128", "torch.mm"),
    Row("GPU time, only ours tuned, batch-invariant bf16, m < 128", "torch.mm"),
    Row("Full accumulation", "torchao eager"),
    Row("Both with fast accumulation", "torchao eager"),
    Row("Host time, FP8 `Linear`", "torchao eager"),
    Row("GPU time, tuned 2:4, bf16 4096³", "our tuned dense"),
    Row("GPU time, tuned 2:4, m = 4096", "PyTorch's dense"),
    Row("GPU time, tuned 2:4, m < 4096", "PyTorch's dense"),
    Row("Eager time, tuned 2:4, where PyTorch plans at each call", "torch._cslt_sparse_mm"),
    Row("GPU time, 3x3 `conv2d` with bias and ReLU, which the peer does not fuse", "PyTorch"),
}

# The README has these rows of each section, and then the whole of one grid.
HEADLINES = {
    "low_level": [Row("Host time, `lt.matmul`", "nvmath.bindings")],
    "host": [
        Row("Host time at (16, 1024, 1024), `matmul(a, b)`", "torch.mm"),
        Row("Host time at (16, 1024, 1024), bound `run()`", "torch.mm(out=)"),
    ],
    "dense": [
        Row("GPU time, untuned bf16", "torch.mm"),
        Row("GPU time, untuned int8", "torch._int_mm"),
    ],
    "sparse": [
        Row("GPU time, tuned 2:4, m = 4096", "our tuned dense"),
        Row("GPU time, tuned 2:4, m < 4096", "our tuned dense"),
    ],
    "grouped": [
        Row("Grouped product, bf16", "torch._grouped_mm"),
        Row("Grouped product, FP8", "torch._scaled_grouped_mm"),
    ],
    "models": [
        Row("Four Llama layers, one token, in a graph", "bf16"),
        Row("Four Llama layers, 2,048 tokens, in a graph", "bf16"),
        Row("Four Llama layers, one token, eager", "bf16"),
        Row("Four Llama layers, one token, compiled", "torchao"),
        Row("Four Llama layers, 2,048 tokens, compiled", "torchao"),
    ],
    "fp8_training": [Row('A layer\'s forward and backward, `"fp8-tensor"`', "bf16")],
}
_HEADLINE_GRID = "quantised"
# If they were measured, it also has the experts beside both peers, and the table of `generate`.
_EXPERTS_SECTIONS = ("experts", "humming")
_GENERATE = "generate"


class Machine(NamedTuple):
    """The part of the page for one card and release of cuBLASLt."""

    name: str
    setting: str
    tables: dict[str, str]
    """The Markdown of each section of the benchmark."""

    @property
    def has_headlines(self) -> bool:
        return {*HEADLINES, _HEADLINE_GRID} <= self.tables.keys()


def update(runs: Sequence[Run]) -> None:
    """Merge the runs into the page, and renew the README from the page's first machine.

    The first run moves to the top, if it has all that the README shows.
    """
    page = pages.DOCS / "performance.md"
    machines = {machine.name: machine for machine in parse(pages.read(page, "ratios"))}
    measured = [_from_run(run) for run in runs]
    for new in measured:
        old = machines.get(new.name)
        # Tables that were measured beside other releases of the peers cannot share a setting.
        kept = old.tables if old and old.setting == new.setting else {}
        machines[new.name] = new._replace(tables=kept | new.tables)

    first = measured[0]
    if first.has_headlines:
        machines = {first.name: machines.pop(first.name), **machines}
    ordered = list(machines.values())
    pages.fill(page, "ratios", "\n\n".join(map(render, ordered)))
    pages.fill(pages.DOCS.parent / "README.md", "figures", headlines(ordered))


def plot() -> None:
    """Draw the page's first machine. It is read back, so that the plot agrees with the tables."""
    machine, *_ = parse(pages.read(pages.DOCS / "performance.md", "ratios"))
    sections = {name: Section(recorded_ratios(machine, name), []) for name in machine.tables}
    report.plot(Run({"Machine": machine.name}, sections), pages.DOCS / "performance.png")


def recorded_ratios(machine: Machine, section: str) -> list[Ratio]:
    """Those of a section's grids, and those that the README quotes. Each has only its mean."""
    ratios = []
    for part in machine.tables[section].split("### ")[1:]:
        heading, _, table = part.partition("\n")
        header, _rule, *lines = pages.cells(table)
        counts = [re.fullmatch(r"([\d,]+) rows?", column) for column in header[2:]]
        for title, peer, *cells in lines:
            line = Ratio(title, peer, must=None, aim=None, by_shape=[])
            if Row(title, peer) in HEADLINES.get(section, ()) and cells[0]:
                ratios.append(line._replace(by_shape=[float(cells[0])], headline=True))
            for count, cell in zip(counts, cells, strict=True):
                if count and cell[:1].isdigit():
                    rows = int(count[1].replace(",", ""))
                    ratios.append(line._replace(by_shape=[float(cell)], grid=heading, rows=rows))
    return ratios


def render(machine: Machine) -> str:
    parts = [f"## {machine.name}", machine.setting]
    for section in dict.fromkeys([*HEADINGS, *machine.tables]):
        if section in machine.tables:
            parts.append(f"<!-- {section} -->\n{machine.tables[section]}")
    return "\n\n".join(parts)


def parse(text: str) -> list[Machine]:
    """The machines that `render` has written into `text`."""
    machines = []
    for part in re.split(r"^## ", text, flags=re.MULTILINE)[1:]:
        head, *sections = re.split(r"^<!-- ", part, flags=re.MULTILINE)
        name, _, setting = head.partition("\n")
        tables = {}
        for section in sections:
            section_name, _, markdown = section.partition(" -->")
            tables[section_name] = markdown.strip()
        machines.append(Machine(name, setting.strip(), tables))
    return machines


def headlines(machines: Sequence[Machine]) -> str:
    """The README's figures: those of the first machine that has them all."""
    machine = next((machine for machine in machines if machine.has_headlines), None)
    if machine is None:
        return "No whole run is recorded."
    lines = []
    for section, rows in HEADLINES.items():
        for title, peer, ratio, *_ in pages.cells(machine.tables[section]):
            if Row(title, peer) in rows:
                lines.append([title, peer, ratio])
    grid_heading, _, grid = machine.tables[_HEADLINE_GRID].partition("\n\n")
    parts = [
        f"On {machine.name}:",
        pages.table(["Work", "Peer", "Ratio"], lines),
        grid.replace("Work", grid_heading.removeprefix("### "), 1),
    ]
    if experts := _experts(machine):
        parts.append(experts)
    if _GENERATE in machine.tables:
        parts.append(machine.tables[_GENERATE].partition("\n\n")[2])
    return "\n\n".join(parts)


def _experts(machine: Machine) -> str | None:
    """One table from the grids of uniform routing, with the lines of each layer together."""
    header, lines = None, []
    for section in _EXPERTS_SECTIONS:
        for grid in machine.tables.get(section, "").split("### "):
            if grid.startswith(EXPERTS_GRID):
                header, _rule, *more = pages.cells(grid)
                lines += more
    if header is None:
        return None
    titles = [title for title, *_ in lines]
    lines.sort(key=lambda line: titles.index(line[0]))
    return pages.table([EXPERTS_GRID, *header[1:]], lines)


def _from_run(run: Run) -> Machine:
    """A section that failed is left out, so that it replaces no whole one."""
    tables = {}
    for name, section in run.sections.items():
        if section.failure:
            print(f"Section {name} failed, so its tables are not written.", file=sys.stderr)
        else:
            tables[name] = _tables(name, section)
    return Machine(report.machine_name(run), report.setting(run), tables)


def _tables(name: str, section: Section) -> str:
    if name == _GENERATE:
        return f"### {HEADINGS[name]}\n\n{report.rates(section.timings)}"
    lost = {Row.of(ratio) for ratio in section.ratios if _is_loss(ratio)}
    left_out = _REPEATS - lost
    ratios = [ratio for ratio in section.ratios if Row.of(ratio) not in left_out]
    parts = report.grid_tables(ratios, targets=False)
    others = [ratio for ratio in ratios if not ratio.grid]
    if others:
        parts.append(f"### {HEADINGS.get(name, name)}\n\n{report.table(others, targets=False)}")
    return "\n\n".join(parts)


def _is_loss(ratio: Ratio) -> bool:
    return ratio.mean is not None and ratio.mean < 1
