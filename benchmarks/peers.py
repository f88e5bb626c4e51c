"""Fill the disk caches of the peers' compilers, so that their sections spend no time compiling.

Each shape of each peer gets a process, and all run at once. They need the GPU, and time nothing.
"""

import argparse
import subprocess
import sys
from importlib import import_module
from itertools import product

from benchmarks.products import LAYER_ROWS

PEERS = ("torchao", "deepgemm")
WEIGHTS = ((4096, 4096), (4096, 14336))  # only two, because each is compiled for


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("peer", nargs="?", choices=PEERS, help="default: both")
    parser.add_argument("rows", nargs="*", type=int, help="default: all that are timed")
    parser.add_argument("--shape", nargs=3, type=int, help="only this m, n and k, in this process")
    options = parser.parse_args(arguments)
    peers = [options.peer] if options.peer else PEERS
    if options.shape:
        for peer in peers:
            import_module(f"benchmarks.{peer}").compile_for(*options.shape)
        return 0
    commands = [
        [sys.executable, "-m", "benchmarks.peers", peer, "--shape", *map(str, (m, *weight))]
        for peer, m, weight in product(peers, options.rows or LAYER_ROWS, WEIGHTS)
    ]
    statuses = [process.wait() for process in [*map(subprocess.Popen, commands)]]
    return int(any(statuses))


if __name__ == "__main__":
    sys.exit(main())
