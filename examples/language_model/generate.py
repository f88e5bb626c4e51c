"""Convert a language model to each format. Show its memory, its perplexity and an answer.

    python examples/language_model/generate.py [--model NAME_OR_FOLDER] [--tokens 8192]

Needs ltbind[transformers]. The text is the Constitution of the United States, which is in the
public domain. Exits with status 1 unless "fp8" and the weight-only formats stay within 3% of
bfloat16's perplexity.
"""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
from place import gpu_or_emulator
from transformers import AutoModelForCausalLM, AutoTokenizer

import ltbind.torch

TEXT = (Path(__file__).parent / "constitution.txt").read_text("utf-8")
FORMATS = ("fp8", "fp8-tensor", "fp8-block", "int8", "fp8-weight", "int8-weight")
BOUNDED = ("fp8", "fp8-weight", "int8-weight")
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
def main(source: str, tokens: int, device: str) -> int:
    original = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).to(device)
    tokenizer = AutoTokenizer.from_pretrained(source)
    ids = tokenizer(TEXT, return_tensors="pt", truncation=True, max_length=tokens).input_ids[0]
    found = {}
    print(f"{'Format':12} {'MB':>5}  Perplexity on {len(ids):,} tokens; {QUESTION!r}")
    for name in ("bfloat16", *FORMATS):
        model = ltbind.torch.convert(copy.deepcopy(original), name) if found else original
        found[name] = perplexity(model, ids.to(device))
        change, size = found[name] / found["bfloat16"] - 1, model.get_memory_footprint() / 1e6
        print(f"{name:12} {size:5.0f}  {found[name]:.3f} ({change:+.1%})", end="  ")
        print(repr(answer(model, tokenizer)))
    return 0 if all(found[name] <= 1.03 * found["bfloat16"] for name in BOUNDED) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=8192, help="of the text, at most")
    options = parser.parse_args()
    with gpu_or_emulator() as device:
        status = main(options.model, options.tokens, device)
    sys.exit(status)
