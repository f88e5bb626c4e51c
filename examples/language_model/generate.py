"""Convert a language model to each format. Show its memory, its perplexity and an answer.

    python examples/language_model/generate.py [--model NAME_OR_FOLDER] [--tokens 8192]
                                               [--formats fp8 nvfp4 ...]

Needs ltbind[transformers]. Both texts are in the public domain: the start of Isaac Newton's Opticks
(1730), and the Constitution of the United States.
"""

import argparse
import copy
from pathlib import Path
from typing import Any

import torch
from place import gpu_or_emulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import ltbind.torch

TEXTS = {path.stem: path.read_text("utf-8") for path in sorted(Path(__file__).parent.glob("*.txt"))}
FORMATS = ("fp8", "fp8-tensor", "fp8-block", "int8", "fp8-weight", "int8-weight")
FORMATS += ("mxfp8", "mxfp8-weight", "nvfp4", "nvfp4-weight", "mxfp4-weight")
QUESTION = "What is a matrix?"
WINDOW = 512


def perplexity(model: Any, ids: torch.Tensor) -> float:
    windows = [window[None] for window in ids.split(WINDOW) if len(window) > 1]
    total = sum(model(window, labels=window).loss * (window.numel() - 1) for window in windows)
    return float(torch.exp(total / sum(window.numel() - 1 for window in windows)))


def answer(model: Any, tokenizer: Any) -> str:
    prompt = QUESTION
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": QUESTION}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    given = tokenizer(prompt, return_tensors="pt").to(model.device)
    ids = model.generate(**given, max_new_tokens=16, do_sample=False)[0]
    return str(tokenizer.decode(ids[given.input_ids.shape[1] :], skip_special_tokens=True))


@torch.inference_mode()
def main(source: str, tokens: int, formats: list[str], device: str) -> None:
    """Measure the model in bfloat16, and then each format against that."""
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(source)
    options = {"return_tensors": "pt", "truncation": True, "max_length": tokens}
    texts = {title: tokenizer(text, **options).input_ids[0] for title, text in TEXTS.items()}
    expected: dict[str, float] = {}
    for name in ("bfloat16", *formats):
        model = original
        if name in formats:
            model = ltbind.torch.convert(copy.deepcopy(original), name)
        print(f"{name}: {model.get_memory_footprint() / 1e6:.0f} MB")
        for title, ids in texts.items():
            found = perplexity(model, ids.to(device))
            change = found / expected.setdefault(title, found) - 1
            print(f"  Perplexity on {len(ids):,} tokens of {title}: {found:.3f} ({change:+.1%})")
        print(f"  {QUESTION} {answer(model, tokenizer)!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192, help="of each text, at most")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="any that convert takes")
    options = parser.parse_args()
    with gpu_or_emulator() as device:
        main(options.model, options.tokens, options.formats, device)
