"""The patterns by which a `quantization_config` names its layers.

Another class than the saved one may open the checkpoint: the base model, one with another head, or
the text model alone. It gives a layer another prefix, and takes the values of a layer that no
pattern matches for its weight. The target "Linear" would also match that class's new head.
"""

import re
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from ltbind.torch.checkpoints.schemes import Scheme

_ANY_PREFIX = r"(.*\.)?"


class Names(NamedTuple):
    """What readers may call a module."""

    known: list[str]  # in the model, and in the checkpoint
    tails: list[str]  # what its name ends in under any prefix, the shortest first
    aliases: list[str]  # in classes that open a part of the checkpoint


class DescribedLayer(NamedTuple):
    scheme: Scheme | None  # None: it is not quantised
    is_stack: bool
    names: Names


def by_scheme(layers: list[DescribedLayer]) -> dict[Scheme, list[str]]:
    """Those of experts come first, since transformers takes the first that mentions them."""
    stacks = [layer for layer in layers if layer.is_stack]
    others = [layer for layer in layers if not layer.is_stack]
    schemes = dict.fromkeys(layer.scheme for layer in stacks + others if layer.scheme is not None)
    return {scheme: _targets(scheme, layers) for scheme in schemes}


def _targets(scheme: Scheme, layers: list[DescribedLayer]) -> list[str]:
    """Patterns that match the layers of this scheme, and no others."""
    others = [layer for layer in layers if layer.scheme != scheme]
    taken = {_probe(name, layer) for layer in others for name in layer.names.known}

    @cache
    def is_free(pattern: str) -> bool:
        return not any(map(re.compile(pattern).match, taken))

    targets = []
    for layer in layers:
        if layer.scheme == scheme:
            # One for all the layer's names, since readers warn of each target that matches nothing.
            targets.append("re:" + "|".join(_patterns(layer, is_free)))
    return [*dict.fromkeys(targets)]


def _patterns(layer: DescribedLayer, is_free: Callable[[str], bool]) -> list[str]:
    """For each of its names, the widest pattern that matches no layer of another scheme."""
    loose = [
        pattern for tail in layer.names.tails for pattern in _candidates(_ANY_PREFIX, tail, layer)
    ]
    patterns: list[str] = []
    for name in (*layer.names.known, *layer.names.aliases):
        for pattern in (*loose, *_candidates("", name, layer)):
            if re.match(pattern, _probe(name, layer)) and is_free(pattern):
                patterns.append(pattern)
                break
    return [*dict.fromkeys(patterns)]


def _candidates(prefix: str, name: str, layer: DescribedLayer) -> tuple[str, str]:
    """For any numbers in the name, and for its own."""
    end = "[.]" if layer.is_stack else "$"
    parts = [r"\d+" if part.isdigit() else re.escape(part) for part in name.split(".")]
    return prefix + r"\.".join(parts) + end, prefix + re.escape(name) + end


def _probe(name: str, layer: DescribedLayer) -> str:
    """Readers match a stack's pattern with what lies in it."""
    return f"{name}." if layer.is_stack else name
