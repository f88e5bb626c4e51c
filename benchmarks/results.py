"""What a section measures, and the ratios that are taken from it."""

import json
from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import Any, NamedTuple

Shape = tuple[int, ...]


class Timing(NamedTuple):
    """Microseconds for each contender, on one shape of one kind of work."""

    work: str
    shape: Shape
    times: dict[str, float]


class Comparison(NamedTuple):
    """The peer's time over ours, as a geometric mean over the shapes of `work` that `only` takes.

    `ours` and `peer` name contenders. A contender named "peer / setting" is the same peer. Of
    several settings or peers, the fastest counts on each shape.

    A `headline` is like for like and against the strongest peer, and is listed first and plotted.
    With `grid`, the ratio is that grid's cell for shapes of `rows` rows.
    """

    title: str
    work: str | tuple[str, ...]
    ours: str
    peer: str | tuple[str, ...]
    must: float | None = None
    aim: float | None = None
    only: Callable[[Shape], bool] = lambda _: True
    headline: bool = False
    grid: str | None = None
    rows: int | None = None

    def across(self, grid: str, rows: Iterable[int]) -> list["Comparison"]:
        """A line of `grid`, with one cell for each row count."""
        return [self._replace(grid=grid, rows=m) for m in rows]


class Ratio(NamedTuple):
    title: str
    peer: str
    must: float | None
    aim: float | None
    by_shape: list[float]
    headline: bool = False
    grid: str | None = None
    rows: int | None = None

    @property
    def mean(self) -> float | None:
        return geometric_mean(self.by_shape) if self.by_shape else None

    @property
    def verdict(self) -> str:
        if self.mean is None:
            return "not measured"
        if self.aim and self.mean >= self.aim:
            return "aim met"
        if self.must:
            return "must met" if self.mean >= self.must else "missed"
        return "below aim" if self.aim else ""


def ratio(comparison: Comparison, timings: Iterable[Timing]) -> Ratio:
    """It has no shapes, and so no mean, unless both sides were timed on every shape it takes."""
    c = comparison
    works, peers = _names(c.work), _names(c.peer)
    by_shape: list[float] = []
    for work, shape, times in timings:
        if work in works and c.only(shape) and c.rows in (None, shape[0]):
            theirs = [us for name, us in times.items() if name.partition(" / ")[0] in peers]
            if not theirs or c.ours not in times:
                by_shape.clear()
                break
            by_shape.append(min(theirs) / times[c.ours])
    return Ratio(c.title, " or ".join(peers), c.must, c.aim, by_shape, c.headline, c.grid, c.rows)


class Section(NamedTuple):
    """`failure` is the error of a section that did not measure everything."""

    ratios: list[Ratio]
    timings: list[Timing]
    failure: str | None = None


class Run(NamedTuple):
    """All that a report needs."""

    setting: dict[str, str]
    sections: dict[str, Section]

    @property
    def ratios(self) -> list[Ratio]:
        return [r for section in self.sections.values() for r in section.ratios]

    @property
    def timings(self) -> list[Timing]:
        return [timing for section in self.sections.values() for timing in section.timings]

    @property
    def failures(self) -> dict[str, str]:
        return {name: s.failure for name, s in self.sections.items() if s.failure}

    def to_json(self) -> str:
        sections = {name: _to_json(section) for name, section in self.sections.items()}
        return json.dumps({"setting": self.setting, "sections": sections}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Run":
        data = json.loads(text)
        return cls(data["setting"], {name: _from_json(s) for name, s in data["sections"].items()})


def merged(runs: Iterable[Run], order: Iterable[str]) -> list[Run]:
    """One run for each setting, with its sections in `order`. A later section replaces its like."""
    groups: dict[tuple[tuple[str, str], ...], dict[str, Section]] = {}
    for run in runs:
        groups.setdefault(tuple(run.setting.items()), {}).update(run.sections)
    first = [*order]
    return [
        Run(dict(setting), {name: found[name] for name in [*first, *found] if name in found})
        for setting, found in groups.items()
    ]


def _names(given: str | tuple[str, ...]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else given


def _to_json(section: Section) -> dict[str, Any]:
    return {
        "ratios": [r._asdict() | {"mean": r.mean, "verdict": r.verdict} for r in section.ratios],
        "timings": [timing._asdict() for timing in section.timings],
        "failure": section.failure,
    }


def _from_json(data: dict[str, Any]) -> Section:
    ratios = [Ratio._make(r[field] for field in Ratio._fields) for r in data["ratios"]]
    timings = [Timing(t["work"], tuple(t["shape"]), t["times"]) for t in data["timings"]]
    return Section(ratios, timings, data["failure"])
