"""What a section measures, and the ratios that are taken from it."""

import json
from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import NamedTuple

Shape = tuple[int, ...]


class Timing(NamedTuple):
    """Microseconds for each contender, on one shape of one kind of work."""

    work: str
    shape: Shape
    times: dict[str, float]


class Comparison(NamedTuple):
    """The peer's time over ours, as a geometric mean over the shapes of `work` that `only` takes.

    `ours` and `peer` name contenders. A contender named "peer / setting" is the same peer, and
    its fastest setting counts on each shape.
    """

    title: str
    work: str | tuple[str, ...]
    ours: str
    peer: str
    must: float | None = None
    aim: float | None = None
    only: Callable[[Shape], bool] = lambda _: True


class Ratio(NamedTuple):
    title: str
    peer: str
    must: float | None
    aim: float | None
    by_shape: list[float]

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
    c = comparison
    works = (c.work,) if isinstance(c.work, str) else c.work
    by_shape = [
        min(us for name, us in times.items() if name.partition(" / ")[0] == c.peer) / times[c.ours]
        for work, shape, times in timings
        if work in works and c.only(shape)
    ]
    return Ratio(c.title, c.peer, c.must, c.aim, by_shape)


class Run(NamedTuple):
    """All that a report needs. `failures` has the error of each section that stopped early."""

    setting: dict[str, str]
    ratios: list[Ratio]
    timings: list[Timing]
    failures: dict[str, str]

    def to_json(self) -> str:
        ratios = [r._asdict() | {"mean": r.mean, "verdict": r.verdict} for r in self.ratios]
        timings = [timing._asdict() for timing in self.timings]
        return json.dumps(self._asdict() | {"ratios": ratios, "timings": timings}, indent=1)

    @classmethod
    def from_json(cls, text: str) -> "Run":
        data = json.loads(text)
        ratios = [Ratio._make(map(r.get, Ratio._fields)) for r in data["ratios"]]
        timings = [Timing(t["work"], tuple(t["shape"]), t["times"]) for t in data["timings"]]
        return cls(data["setting"], ratios, timings, data["failures"])
