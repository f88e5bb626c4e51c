"""Rules of GPUs and library releases, as rows of tables."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ltbind._errors import UnsupportedError
from ltbind._loading import Version, dotted
from ltbind._product.product import Product


class Platform(NamedTuple):
    capability: tuple[int, int]
    version: Version


class Rule(NamedTuple):
    """`why` and `cure` are templates, given the product `p`, the `gpu` and the `release`."""

    applies: Callable[[Product, Platform], object]
    why: str
    cure: str


def first(rules: Iterable[Rule], product: Product, platform: Platform) -> tuple[str, str] | None:
    """The reason and the cure of the first rule that applies."""
    for rule in rules:
        if rule.applies(product, platform):
            gpu = "compute capability {}.{}".format(*platform.capability)
            values = {"p": product, "gpu": gpu, "release": dotted(platform.version)}
            return rule.why.format(**values), rule.cure.format(**values)
    return None


def refuse(rules: Iterable[Rule], product: Product, platform: Platform) -> None:
    if reason := first(rules, product, platform):
        raise UnsupportedError("{}. {}.".format(*reason))


ROW_BIAS = Rule(
    lambda p, _: p.has_row_bias,
    "the library adds a bias along the other axis in this layout",
    "Drop the bias",
)
SCALED_C = Rule(
    lambda p, _: p.scale_c,
    "the library scales c in no combination of types that it takes",
    "Fold scales.c into beta",
)
