"""Seeded problems, threads, graphs and memory on a GPU. Each failure is printed with its seed."""

import argparse
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing

import numpy as np

import ltbind
from scripts import pages, workers
from scripts.workers import Task

KINDS = ("torch", "cupy", "numpy")  # by seed, modulo 3
FAMILIES = ("products", "conv2d", "embedding")
SCENARIOS = ("threads", "graphs", "plans", "out_of_memory", "calls")
ALONE = "calls"  # it watches the free memory of the whole GPU
FULL_COUNT = 20_000
PATIENCE_S = 60
_SHOWN = 30  # failures that are printed in full


def problem(family: str, seed: int) -> str:
    from scripts import seeded

    return seeded.check(family, KINDS[seed % len(KINDS)], seed)


def scenario(name: str, share: float) -> str:
    from scripts import scenarios  # only the workers import torch

    figures: str = getattr(scenarios, name)(share)
    return figures


def gpu_works() -> bool:
    """After an illegal access, every later call of the process fails."""
    one = np.ones((1, 1), np.float32)
    try:
        return bool(ltbind.matmul(one, one) == 1)
    except ltbind.Error:
        return False


def stages(parts: list[str], first: int, count: int, processes: int) -> list[list[list[Task]]]:
    """For each stage, the queues that run side by side."""
    together: list[list[Task]] = []
    alone: list[list[Task]] = []
    for part in parts:
        if part in SCENARIOS:
            (alone if part == ALONE else together).append([(scenario, part, count / FULL_COUNT)])
        elif part == "products":
            tasks = [(problem, part, first + i) for i in range(count)]
            together += [tasks[i::processes] for i in range(processes)]
        else:  # one process, because each compiles the kernels anew
            together.append([(problem, part, first + i) for i in range(-(-count // 40))])
    return [together, alone]


def _reports(plan: list[list[list[Task]]], deadline: float) -> Iterator[workers.Report]:
    for queues in plan:
        with closing(workers.run(queues, gpu_works, PATIENCE_S)) as reports:
            for report in reports:
                yield report
                if time.monotonic() > deadline:
                    return


def main() -> int:
    every = [*FAMILIES, *SCENARIOS]
    parser = argparse.ArgumentParser("python -m scripts.stress", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(every)}; default: all")
    parser.add_argument("--count", type=int, default=FULL_COUNT, help="products; the rest follow")
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--workers", type=int, default=12, help="best a multiple of 3")
    parser.add_argument("--time-limit", type=float, default=np.inf, help="in seconds")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(every):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(every)}.")
    if min(options.count, options.workers) < 1 or options.seed < 0:
        parser.error("--count and --workers must be positive, and --seed not negative")
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LTBIND_TUNING_STORE="off")

    plan = stages(options.parts or every, options.seed, options.count, options.workers)
    tally = Counter((task[1], "not run") for stage in plan for queue in stage for task in queue)
    start, failures = time.monotonic(), 0
    for (_, part, seed), passed, text in _reports(plan, start + options.time_limit):
        tally[part, "not run"] -= 1
        tally[part, "failed" if not passed else "right" if part in SCENARIOS else text] += 1
        if not passed:
            failures += 1
            again = f" --seed {seed} --count 1 ({KINDS[seed % 3]})" if part in FAMILIES else ""
            shown = text if failures <= _SHOWN else text.strip().splitlines()[-1][:200]
            print(f"FAILED {part}{again}: {shown}", flush=True)
        elif part in SCENARIOS:
            print(f"{part}: {text}", flush=True)
    columns = ("right", "refused", "failed", "not run")
    rows = ([part, *(f"{tally[part, c]:,}" for c in columns)] for part in options.parts or every)
    print(f"\n{pages.table(['Part', *columns], rows)}\n\n{time.monotonic() - start:.0f} s")
    return int(any(count for (_, outcome), count in tally.items() if outcome in columns[2:]))


if __name__ == "__main__":
    sys.exit(main())
