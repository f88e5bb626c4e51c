"""`ltbind check`'s cases and the stress problems, with cuBLASLt choosing as on other cards.

A result is judged only if all of its kernels ran on the real GPU. The others are only planned.
"""

import argparse
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

from ltbind._commands.check.cases import CASES
from ltbind._runtime.device import context, driver
from scripts import pages, workers
from tests.other_cards import judging
from tests.other_cards.double import CARDS, Double
from tests.stress.running import FAILED, NOT_RUN, PATIENCE_S, RARITY, Summary, all_passed
from tests.stress.tasks import WORKER_VARIABLES, gpu_works

_COLUMNS = (judging.RIGHT, judging.PLANNED, judging.REFUSED, FAILED, NOT_RUN)


def tasks_for(card, first_seed, count, words=()):
    """With `words`, only the tasks that have one of them in their name."""
    tasks = [judging.CheckCase(card, name) for name in CASES]
    for family, rarity in RARITY.items():
        seeds = range(first_seed, first_seed + round(count / rarity))
        tasks += [judging.StressProblem(card, family, seed) for seed in seeds]
    if not words:
        return tasks
    return [task for task in tasks if any(word in str(task) for word in words)]


def run(double, tasks, processes):
    """Run each card's tasks, print failures as they come, and return a `Summary`."""
    queues = [
        workers.Queue(own[i::processes], double.environment(CARDS[card]))
        for card, own in tasks.items()
        for i in range(processes)
    ]
    tallies = {card: Counter({NOT_RUN: len(own)}) for card, own in tasks.items()}
    for task, passed, text in workers.run(queues, gpu_works, PATIENCE_S):
        tally = tallies[task.card]
        tally[NOT_RUN] -= 1
        tally[text if passed else FAILED] += 1
        if not passed:
            print(f"FAILED as {task.card}: {task}: {text}", file=sys.stderr)
    rows = [
        [card, f"{CARDS[card].major}.{CARDS[card].minor}", *pages.counts(tally, _COLUMNS)]
        for card, tally in tallies.items()
    ]
    table = pages.table(["As", "Capability", *_COLUMNS], rows)
    return Summary(table, all_passed(tallies.values()))


def main():
    parser = argparse.ArgumentParser("python -m tests.other_cards", description=__doc__)
    parser.add_argument("cards", nargs="*", help=f"any of {', '.join(CARDS)}; default: all")
    parser.add_argument("--count", type=int, default=800, help="products, and as many sums")
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument(
        "--only", nargs="+", default=(), metavar="WORD", help="cases and families with such a name"
    )
    parser.add_argument("--workers", type=int, default=3, help="for each card")
    parser.add_argument("--page", type=Path, help="also write the summary into this page")
    options = parser.parse_args()
    if unknown := set(options.cards) - set(CARDS):
        parser.error(f"there is no card {min(unknown)!r}. Choose from {', '.join(CARDS)}.")
    if options.workers < 1 or min(options.count, options.seed) < 0:
        parser.error("--workers must be positive, and --count and --seed not negative")
    if options.only and options.page:
        parser.error("--page is for a whole run, without --only")
    tasks = {
        card: tasks_for(card, options.seed, options.count, options.only)
        for card in options.cards or CARDS
    }
    if not any(tasks.values()):
        parser.error(f"no task's name has any of {', '.join(options.only)}")
    os.environ.update(WORKER_VARIABLES)

    with tempfile.TemporaryDirectory() as folder:
        capability = context.state.device().capability
        double = Double(Path(folder), Path(driver.library.path), capability)
        summary = run(double, tasks, options.workers)
    print(summary.text)
    if options.page:
        pages.fill(options.page, "other cards", f"{pages.machine()}.\n\n{summary.text}")
    return 0 if summary.passed else 1


if __name__ == "__main__":
    sys.exit(main())
