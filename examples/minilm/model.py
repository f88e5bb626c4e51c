"""sentence-transformers/all-MiniLM-L6-v2, its sentences and its device, for the two examples."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import ltbind

SENTENCES = (Path(__file__).parent / "sentences.txt").read_text().splitlines()


@contextmanager
def loaded(description: str) -> Iterator[tuple[Any, Any]]:
    """The float32 model that the command line names and its tokenizer, on a GPU or emulated."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--model",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a local folder, or a name to download (default: %(default)s)",
    )
    source = parser.parse_args().model
    model = AutoModel.from_pretrained(source, dtype=torch.float32)
    model.pooler = None  # sentence embeddings are means over tokens
    model.eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(source)
    if torch.cuda.is_available():
        print(f"On the {torch.cuda.get_device_name()}.")
        yield model.cuda(), tokenizer
    else:
        print("No GPU: products run in ltbind's emulator, on the CPU.")
        with ltbind.testing.emulate():
            yield model, tokenizer
