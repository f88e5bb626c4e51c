"""Checked by `mypy --strict`, never run: the array functions keep the type of their arrays.

An unneeded ignore fails. tests/binding/typed_usage.py does the same for `lt` and `splt`.
"""

from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import ltbind
from ltbind.descriptors import MatmulDesc

Half = NDArray[np.float16]


class Tensor:
    """Stands for the array class of any other library."""


def dense(x: Tensor, half: Half) -> None:
    assert_type(ltbind.matmul(x, x, bias=x, activation="gelu"), Tensor)
    assert_type(ltbind.matmul(half, half.T), Half)
    plan = ltbind.MatmulPlan(x, x, dynamic=True)
    assert_type(plan(x, x, out=x), Tensor)
    assert_type(plan.bind(x, x), ltbind.Bound)
    assert_type(plan.explain(), str)
    assert_type(plan.workspace_size, int)
    ltbind.matmul(x, x, activaton="gelu")  # type: ignore[call-arg]
    ltbind.matmul(x, x, alpha="2")  # type: ignore[arg-type]
    ltbind.matmull(x, x)  # type: ignore[attr-defined]


def quantised(x: Tensor) -> None:
    assert_type(ltbind.quantize(x, "int8", mode="vector"), tuple[Tensor, Tensor])
    assert_type(ltbind.quantize(x, "e2m1", mode="1x16"), tuple[Tensor, tuple[Tensor, Tensor]])
    assert_type(ltbind.ScaleSet(a=x).replace(b=x), ltbind.ScaleSet)
    assert_type(ltbind.Linear(x, input_dtype="int8")(x), Tensor)
    ltbind.matmul(x, x, scales=(x, x))  # type: ignore[arg-type]


def sparse(x: Tensor) -> None:
    assert_type(ltbind.sparse.prune(x), Tensor)
    assert_type(ltbind.sparse.check(x), bool)
    weight = ltbind.sparse.compress(x)
    assert_type(weight.shape, tuple[int, ...])
    assert_type(ltbind.matmul(x, weight.T), Tensor)
    assert_type(ltbind.matmul(weight, x), Tensor)


def operators(x: Tensor) -> None:
    assert_type(ltbind.embedding(x, x), Tensor)
    assert_type(ltbind.conv2d(x, x, stride=(2, 1)), Tensor)
    assert_type(ltbind.Conv2dPlan(x, x)(x), Tensor)


def around_the_arrays() -> None:
    assert_type(ltbind.probe()["libraries"]["cublasLt"]["found"], bool)
    with ltbind.testing.emulate() as emulation, MatmulDesc() as desc:
        assert_type(emulation.calls["cublasLtMatmul"], int)
        assert_type(desc.handle, ltbind.lt.MatmulDesc)
        ltbind.lt.matmul_desc_set_attribute(desc, ltbind.lt.MatmulDescAttribute.FAST_ACCUM, 1)
