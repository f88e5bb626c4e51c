"""GPU time of a whole layer of experts, beside transformers' bfloat16 one with `grouped_mm`.

Shapes are (tokens, experts, those of a token, hidden size, intermediate size). A graph has several
routings, so that no call finds its experts in the cache.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeConfig, Qwen3MoeExperts

import ltbind.torch
from benchmarks import timing
from benchmarks.peers import MIXTURES
from benchmarks.quantised import noted
from benchmarks.report import EXPERTS_GRID
from benchmarks.results import Comparison, Timing
from scripts.tensors import BF16, DEVICE, draw

TOKENS = (1, 16, 128, 2048)
FORMATS = ("fp8", "fp8-block", "fp8-weight")
TOLERANCE = 0.1  # two products, each with two operands that add 0.027, and a gate between them

PEER = "transformers bf16"
_SKEWED_MIXTURE, _SKEWED_TOKENS = "Q", (128, 2048)
_SKEWED_GRID = "Experts with skewed routing, GPU time"
# (must, aim) by the count of tokens
_OF_Q = {1: (2.8, 4.2), 16: (2.6, 3.3), 128: (2.6, 3.2), 2048: (2.8, 4.1)}
_OF_M = {1: (2.9, 3.6), 16: (2.8, 3.3), 128: (2.4, 3.0), 2048: (1.7, 2.5)}
_TARGETS = {
    ("Q", "fp8"): _OF_Q,
    ("Q", "fp8-block"): _OF_Q,
    ("Q", "fp8-weight"): {1: (2.6, 3.5), 16: (2.6, 3.2), 128: (2.4, 3.1), 2048: (1.9, 2.7)},
    ("M", "fp8"): _OF_M,
    ("M", "fp8-block"): _OF_M,
}


class Mixture(NamedTuple):
    experts: int
    top: int  # the experts of a token
    hidden: int
    intermediate: int


class Routing(NamedTuple):
    """The arguments of a layer."""

    x: Any
    chosen: Any
    shares: Any


def title(mixture: str, format: str) -> str:
    experts, top, _, _ = MIXTURES[mixture]
    return f'{top} of {experts} experts, `"{format}"`'


def _comparisons() -> Iterator[Comparison]:
    for mixture in MIXTURES:
        for format in FORMATS:
            line = Comparison(title(mixture, format), f"experts {mixture}", format, PEER)
            yield from line.across(EXPERTS_GRID, TOKENS, _TARGETS.get((mixture, format)))
    for format in FORMATS:
        line = Comparison(title(_SKEWED_MIXTURE, format), "experts, skewed", format, PEER)
        yield from line.across(_SKEWED_GRID, _SKEWED_TOKENS)


COMPARISONS = tuple(_comparisons())


def measure(budget_s: float) -> Iterator[Timing]:
    return layer_timings("experts", FORMATS, TOLERANCE, skewed_too=True)


def layer_timings(
    name_of_work: str, formats: Sequence[str], tolerance: float, *, skewed_too: bool = False
) -> Iterator[Timing]:
    """A format that fails or is wrong is left out, and raises once the others are timed."""
    with torch.no_grad():
        failures: list[str] = []
        for name, sizes in MIXTURES.items():
            mixture = Mixture(*sizes)
            plain = plain_layer(mixture)
            layers = {format: converted(plain, format) for format in formats}
            cases = [(f"{name_of_work} {name}", routings(mixture, tokens)) for tokens in TOKENS]
            if skewed_too and name == _SKEWED_MIXTURE:
                cases += [
                    ("experts, skewed", routings(mixture, m, skewed=True)) for m in _SKEWED_TOKENS
                ]
            for work, arguments in cases:
                tokens, expected = len(arguments[0].x), plain(*arguments[0])
                contenders = {PEER: contender(plain)}
                for format, layer in layers.items():
                    with noted(failures, f"{format} {work} at {tokens} tokens"):
                        timing.check({format: contender(layer)}, arguments[0], expected, tolerance)
                        contenders[format] = contender(layer)
                yield Timing(work, (tokens, *mixture), timing.gpu_times(contenders, arguments))
        if failures:
            raise RuntimeError(f"{len(failures)} failed, and first {failures[0]}")


def compile_for(*sizes: int) -> None:
    compile_layers(FORMATS, Mixture(*sizes))


def compile_layers(formats: Sequence[str], mixture: Mixture) -> None:
    plain = plain_layer(mixture)
    with torch.no_grad():
        for format in formats:
            layer = converted(plain, format)
            for tokens in TOKENS:
                layer(*routings(mixture, tokens)[0])


def plain_layer(mixture: Mixture) -> Any:
    experts, _, hidden, intermediate = mixture
    config = Qwen3MoeConfig(
        num_experts=experts, hidden_size=hidden, moe_intermediate_size=intermediate
    )
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        layer = Qwen3MoeExperts(config)
    up, down = (
        draw(BF16, experts, 2 * intermediate, hidden),
        draw(BF16, experts, hidden, intermediate),
    )
    layer.gate_up_proj = torch.nn.Parameter(up.mul_(0.02), requires_grad=False)
    layer.down_proj = torch.nn.Parameter(down.mul_(0.02), requires_grad=False)
    return layer


def converted(plain: Any, format: str) -> Any:
    return ltbind.torch.convert(torch.nn.Sequential(copy.deepcopy(plain)), format)[0]


def contender(layer: Any) -> Callable[[Routing], Any]:
    return lambda routing: layer(*routing)


def routings(mixture: Mixture, tokens: int, *, skewed: bool = False) -> list[Routing]:
    """Uniform ones, or `skewed` ones in which the i-th expert is chosen with a weight of 1 / i."""
    experts, top, hidden, _ = mixture
    x, found = draw(BF16, tokens, hidden), []
    weights = torch.ones(experts, device=DEVICE)
    if skewed:
        weights /= 1 + torch.randperm(experts, device=DEVICE)
    for turn in range(16 if tokens == 1 else 4 if tokens < 1024 else 2):
        if tokens == 1:  # every expert takes its turn
            chosen = (torch.arange(top, device=DEVICE)[None] * (experts // top) + turn) % experts
        else:
            chosen = torch.multinomial(weights.repeat(tokens, 1), top)
        shares = torch.rand(tokens, top, device=DEVICE).softmax(1).to(BF16)
        found.append(Routing(x, chosen, shares))
    return found
