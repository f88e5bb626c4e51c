"""A mixture's layer as one program: a sort, two grouped products and a weighted sum."""

from functools import partial
from typing import NamedTuple

from ltbind._formats.activations import Activation
from ltbind._formats.elements import QUANTISED
from ltbind._formats.encodings import Encoding
from ltbind._kernels.epilogue import Epilogue
from ltbind._kernels.factor import Factor
from ltbind._kernels.quantize.launch import Prologue
from ltbind._kernels.routing.launch import add_mix, add_sort
from ltbind._product import inputs
from ltbind._product.multiply import add_grouped
from ltbind._product.options import ProductOptions
from ltbind._product.product import Product
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan import elementwise
from ltbind._runtime.plan.builder import Builder


class MixtureLayer(NamedTuple):
    """What to compute, with one axis of tokens."""

    x: View  # [tokens, in]
    experts: View  # [tokens, choices]
    shares: View  # [tokens, choices]
    up: Factor  # [experts, inner, in], or twice as high for a gate
    down: Factor  # [experts, out, inner]
    out: View  # [tokens, out], with contiguous rows
    activation: Activation | None
    input_encoding: Encoding  # into which each product's input is quantised or cast


def add_mixture(builder: Builder, layer: MixtureLayer) -> None:
    """Between the steps, rows have the result's type, or that in which they are multiplied."""
    up, down, out, encoding = layer.up, layer.down, layer.out, layer.input_encoding
    count, pairs = up.shape[0], layer.experts.size
    if not (out.size and pairs and count and up.k and down.k):
        builder.notes.append("There is nothing to multiply, so the result is zeros or empty.")
        elementwise.fill(builder, out)
        return
    is_quantised = encoding.element in QUANTISED
    routing = add_sort(builder, layer.experts, count)
    hidden = builder.scratch(out.dtype if is_quantised else encoding.element, (pairs, down.k))
    results = builder.scratch(out.dtype, (pairs, out.shape[1]))

    def project(
        a: Factor, weight: Factor, d: View, activation: Activation | None, rows: View | None
    ) -> None:
        builder.notes.append(f"The product of {a.name} and {weight.name}:")
        if is_quantised:
            builder.notes.append(f"{a.name} is quantised to {a.dtype} in mode {a.mode!r}.")
        epilogue, options = Epilogue(activation=activation), ProductOptions(out_dtype=d.dtype)
        product = Product(a, weight, _one_batch(d), epilogue, options, routing.ends, rows)
        add_grouped(builder, inputs.converted(builder, product, Prologue(lets_next_start=True)))

    def pending(name: str, values: View) -> Factor:
        return Factor.of(name, _one_batch(values))._replace(quantise_to=encoding)

    x = pending("x", layer.x)
    builder.in_turn(
        [
            partial(project, x, up, hidden, layer.activation, rows=routing.gathered_rows),
            partial(project, pending("hidden", hidden), down, results, activation=None, rows=None),
        ]
    )
    add_mix(builder, out, results, routing.positions, layer.shares)


def _one_batch(matrix: View) -> View:
    return matrix.broadcast((1, *matrix.shape))
