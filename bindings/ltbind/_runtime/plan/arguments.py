"""Options as people type them."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from ltbind._binding.library.errors import nearest
from ltbind._formats import elements
from ltbind._formats.activations import GELU, GRADIENTS, SILU, Activation
from ltbind._formats.elements import Element
from ltbind._formats.scalings import MODES, Scaling


def choice(name: str, value: object, choices: Sequence[str]) -> str:
    """One of `choices`, in any case."""
    if not isinstance(value, str):
        raise TypeError(_must_be_one_of(name, value, choices))
    word = value.strip().lower()
    if word not in choices:
        raise ValueError(f"{_must_be_one_of(name, value, choices)}.{nearest(word, choices)}")
    return word


def _must_be_one_of(name: str, value: object, choices: Sequence[object]) -> str:
    return f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}"


def activation(value: object, choices: Sequence[Activation]) -> Activation | None:
    """Only slips of the pen get a suggestion: quick_gelu, elu and glu are other functions."""
    if value is None:
        return None
    by_name = {row.name: row for row in choices}
    if isinstance(value, str):
        word = value.strip().lower().replace("-", "_")
        has_letters_of_one = any(sorted(word) == sorted(name) for name in by_name)
        if not has_letters_of_one:
            hint = _about_other_activations(word, choices)
            raise ValueError(f"{_must_be_one_of('activation', value, choices)}. {hint}")
    return by_name[choice("activation", value, list(by_name))]


def _about_other_activations(word: str, choices: Sequence[Activation]) -> str:
    if any(word == row.name for row in GRADIENTS):
        return "Only matmul and MatmulPlan compute gradients."
    subject = f"Swish is {SILU!r}, and {GELU!r}" if SILU in choices else f"{GELU!r} is"
    return f"{subject} the tanh form. Apply any other function to the result."


def dtype(name: str, value: object) -> Element | None:
    return None if value is None else elements.parse(value, name)


def quantised_dtype(name: str, value: object) -> Element | None:
    """`dtype`, for an option that may be e2m1."""
    return None if value is None else elements.parse_quantised(value, name)


def mode(name: str, value: object) -> Scaling:
    if type(value) is str and value in MODES:  # which spares a call 0.3 us
        return MODES[value]
    return MODES[choice(name, value, list(MODES))]


def given_mode(name: str, value: object) -> Scaling | None:
    """`mode`, for an option whose default is None."""
    return None if value is None else mode(name, value)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def integer(name: str, value: Any) -> int:
    if type(value) is int:  # which spares a call 0.7 us
        return value
    if not isinstance(value, bool | np.bool_):
        with suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")
