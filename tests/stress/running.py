"""Deals the stress test's tasks out to processes, and sums up what they report."""

import math
import sys
import time
from collections import Counter
from contextlib import closing
from typing import NamedTuple

from scripts import pages, workers
from tests.stress.tasks import SCENARIOS, Scenario, SeededProblem, gpu_works

FULL_COUNT = 20_000
PATIENCE_S = 60
FAILED, NOT_RUN = "failed", "not run"
_COLUMNS = ("right", "refused", FAILED, NOT_RUN)
_SHOWN = 5  # failures of each part that are printed in full
_ALONE = "calls"  # it watches the free memory of the whole GPU

# These families are dealt out to all processes, and get --count divided by this. Most problems of
# the rarer ones compile a kernel.
RARITY = {
    "products": 1,
    "sums": 1,
    "layers": 8,
    "tiled": 8,
    "microscaled": 8,
    "training": 8,
    "grouped": 8,
    "mixtures": 16,
}
# Each of the others gets one process, since every process would compile the kernels anew.
_RARITY_OF_OTHERS = 40


class Summary(NamedTuple):
    text: str
    passed: bool  # every task ran, and none failed


def stages(parts, *, first_seed, count, processes):
    """For each stage, the queues that run side by side."""
    alone, together = [], []
    for part in parts:
        if part in SCENARIOS:
            stage = alone if part == _ALONE else together
            stage.append(workers.Queue([Scenario(part, count / FULL_COUNT)]))
            continue
        own_count = math.ceil(count / RARITY.get(part, _RARITY_OF_OTHERS))
        tasks = [SeededProblem(part, first_seed + i) for i in range(own_count)]
        own_processes = processes if part in RARITY else 1
        together += [workers.Queue(tasks[i::own_processes]) for i in range(own_processes)]
    return [alone, together]


def run(stages, limit_s):
    """Run the stages in turn, print failures as they come, and return a `Summary`."""
    tasks = [task for stage in stages for queue in stage for task in queue.tasks]
    tallies = {task.part: Counter() for task in tasks}
    for task in tasks:
        tallies[task.part][NOT_RUN] += 1
    start, figures = time.monotonic(), []
    for task, passed, text in _reports(stages, deadline=start + limit_s):
        tally = tallies[task.part]
        tally[NOT_RUN] -= 1
        if not passed:
            tally[FAILED] += 1
            shown = text if tally[FAILED] <= _SHOWN else text.strip().splitlines()[-1]
            print(f"FAILED {task}: {shown}", file=sys.stderr)
        elif task.part in SCENARIOS:
            tally["right"] += 1
            figures.append(f"- `{task.part}`: {text}.")
        else:
            tally[text] += 1
        if not tally[NOT_RUN]:
            print(f"{task.part}: done after {time.monotonic() - start:.0f} s", file=sys.stderr)
    rows = [[part, *pages.counts(tally, _COLUMNS)] for part, tally in tallies.items()]
    table = pages.table(["Part", *_COLUMNS], rows)
    return Summary("\n".join([table, "", *figures]), all_passed(tallies.values()))


def all_passed(tallies):
    return not any(tally[FAILED] or tally[NOT_RUN] for tally in tallies)


def _reports(stages, deadline):
    for queues in stages:
        with closing(workers.run(queues, gpu_works, PATIENCE_S)) as reports:
            for report in reports:
                yield report
                if time.monotonic() > deadline:
                    return
