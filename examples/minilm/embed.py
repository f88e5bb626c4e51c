"""Sentence embeddings from all-MiniLM-L6-v2, with every linear layer swapped for ltbind.Linear.

    python examples/minilm/embed.py [--model FOLDER]

Needs torch and transformers. Exits with status 1 unless each sentence's cosine to PyTorch's
embedding in float32 is at least 0.999 in float16, and 0.99 in FP8 and int8 with vector scales.
Single words miss 0.99 at eight bits, so they are shown apart and held to no bound.
"""

import copy
import sys
from typing import Any

import torch
from model import SENTENCES, loaded
from torch import nn
from torch.nn import functional as F

import ltbind

VECTOR = {"weight_mode": "vector", "input_mode": "vector"}
# name: (the options of ltbind.Linear, the lowest cosine allowed)
FORMATS: dict[str, tuple[dict[str, Any], float | None]] = {
    "float16": ({}, 0.999),
    "FP8, vector scales": ({"input_dtype": "float8_e4m3fn", **VECTOR}, 0.99),
    "int8, vector scales": ({"input_dtype": "int8", **VECTOR}, 0.99),
    "int8, tensor scales": ({"input_dtype": "int8"}, None),  # shows why to avoid them
}


class Swapped(nn.Module):
    def __init__(self, linear: nn.Linear, **options: Any) -> None:
        super().__init__()
        self.layer = ltbind.Linear(linear.weight, linear.bias, **options)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layer(x)


def swap_linears(model: nn.Module, **options: Any) -> int:
    """Replace every nn.Linear, and count them."""
    found = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear)]
    for name, linear in found:
        model.set_submodule(name, Swapped(linear, **options))
    return len(found)


def embed(model: Any, texts: list[Any]) -> torch.Tensor:
    """The mean over each text's tokens. One text at a time, so the row count varies."""
    return torch.cat([model(**tokens).last_hidden_state.float().mean(1) for tokens in texts])


def main(model: Any, tokenizer: Any) -> int:
    texts = [tokenizer(text, return_tensors="pt").to(model.device) for text in SENTENCES]
    several = torch.tensor([" " in text for text in SENTENCES])
    lengths = torch.tensor([tokens["input_ids"].shape[1] for tokens in texts])[several]
    print(
        f"Cosines to PyTorch in float32 of {len(lengths)} sentences, of {len(lengths.unique())} "
        f"lengths from {lengths.min()} to {lengths.max()} tokens, and {(~several).sum()} words:"
    )
    expected, passed = embed(model, texts).double(), True
    for name, (options, bound) in FORMATS.items():
        swapped = copy.deepcopy(model).half()
        count = swap_linears(swapped, **options)
        cosines = F.cosine_similarity(embed(swapped, texts).double(), expected).cpu()
        sentences, words = cosines[several], cosines[~several]
        print(
            f"  {name}, {count} layers: lowest {sentences.min():.6f}, "
            f"mean {sentences.mean():.6f}; lowest single word {words.min():.6f}"
        )
        passed &= bound is None or bool(sentences.min() >= bound)
    return 0 if passed else 1


if __name__ == "__main__":
    with loaded(__doc__.splitlines()[0]) as parts:
        status = main(*parts)
    sys.exit(status)
