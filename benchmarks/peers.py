"""Fill the disk caches of the peers' compilers and ours, so that sections spend no time compiling.

Each shape of each section gets a process, and all run at once. They need the GPU, and time nothing.
"""

import argparse
import subprocess
import sys
from collections.abc import Sequence
from importlib import import_module

from benchmarks.products import LAYER_ROWS, LLAMA_WEIGHTS

WEIGHTS = ((4096, 4096), (4096, 14336))  # only two, because each is compiled for
MODEL_TOKENS = (1, 2048)
STEPS = ((8192, 4096, 4096), (8192, 14336, 4096), (16384, 8192, 8192))  # (m, n, k) in training
GENERATED_BATCHES = (1, 32)
# (experts, those of a token, hidden size, intermediate size), like Qwen3's and like Mixtral's
MIXTURES = {"Q": (128, 8, 2048, 768), "M": (8, 2, 4096, 7168)}
_LAYERS = [(m, *weight) for m in LAYER_ROWS for weight in WEIGHTS]
_SHAPES: dict[str, Sequence[tuple[int, ...]]] = {
    "torchao": _LAYERS,
    "deepgemm": _LAYERS,
    "models": [(tokens,) for tokens in MODEL_TOKENS],
    "fp8_training": STEPS,
    "generate": [(batch,) for batch in GENERATED_BATCHES],
    "quantised": LLAMA_WEIGHTS,
    "experts": [*MIXTURES.values()],
    "microscaled": [*LLAMA_WEIGHTS, *MIXTURES.values()],
    "humming": [*LLAMA_WEIGHTS, *MIXTURES.values()],
}


def main(arguments: list[str] | None = None) -> int:
    """Start a process for each shape, or with --shape be one of them."""
    parser = argparse.ArgumentParser("python -m benchmarks.peers", description=__doc__)
    parser.add_argument("section", nargs="?", choices=_SHAPES, help="default: all")
    parser.add_argument("rows", nargs="*", type=int, help="default: all that are timed")
    parser.add_argument("--shape", nargs="+", type=int, help="only this shape, in this process")
    options = parser.parse_args(arguments)
    if options.shape:
        if not options.section:
            parser.error("--shape needs a section")
        import_module(f"benchmarks.{options.section}").compile_for(*options.shape)
        return 0
    commands = [
        [sys.executable, "-m", "benchmarks.peers", section, "--shape", *map(str, shape)]
        for section, shapes in _SHAPES.items()
        for shape in shapes
        if options.section in (None, section) and (not options.rows or shape[0] in options.rows)
    ]
    processes = [subprocess.Popen(command) for command in commands]
    statuses = [process.wait() for process in processes]
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
