"""Searching for algorithms, and remembering them."""

import json

import numpy as np
import pytest

import ltbind
from ltbind._runtime import store
from reference import assert_close, draw, product, pruned
from targets import BF16, E4M3


@pytest.fixture
def store_file(monkeypatch, tmp_path):
    monkeypatch.setenv("LTBIND_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning.json"


def algorithm(plan):
    return plan.explain().splitlines()[1]


@pytest.mark.parametrize("dtype", [BF16, E4M3, np.dtype("i1"), np.dtype("f4")], ids=str)
def test_tuning_is_right_and_writes_nothing_of_the_callers(gpu, random, store_file, dtype):
    a, b = draw(random, (32, 2048), dtype), draw(random, (64, 2048), dtype).T
    x, w = gpu.put(a), gpu.put(b)
    plan = ltbind.MatmulPlan(x, w)
    out = gpu.poisoned((32, 64), gpu.get(plan(x, w)).dtype)
    plan.tune(x, w, out=out, budget_s=0.05)
    assert "(tuned)" in algorithm(plan) and store_file.exists()
    assert set(gpu.get(out).tobytes()) == {0xFF}
    assert_close(gpu.get(plan(x, w, out=out)), product(a, b), dtype)


def in_a_new_process(a, b, sparse):
    """The tuned algorithm, the result, and how many launches the choice took."""
    store._store.cache_clear()
    with ltbind.testing.emulate() as emulation:
        weight = ltbind.sparse.compress(b.T).T if sparse else b
        plan = ltbind.MatmulPlan(a, weight, tune=True)
        launches = emulation.calls["cublasLtMatmul"] + emulation.calls["cusparseLtMatmul"]
        return algorithm(plan), plan(a, weight), launches


@pytest.mark.parametrize("sparse", [False, True])
def test_second_process_runs_no_search(random, store_file, sparse):
    a, b = draw(random, (16, 64), BF16), pruned(draw(random, (32, 64), BF16)).T
    first, second = in_a_new_process(a, b, sparse), in_a_new_process(a, b, sparse)
    assert first[2] > 0 == second[2] and first[0] == second[0]
    assert_close(second[1], product(a, b))


def test_search_looks_beyond_the_heuristic(random, store_file, monkeypatch):
    monkeypatch.setattr("ltbind._product.options.BUDGET_S", 600)  # ends when all were tried
    a, b = draw(random, (16, 64), BF16), draw(random, (64, 32), BF16)
    assert (
        "stages_id=16" in in_a_new_process(a, b, False)[0]
    )  # the emulator's fastest, never offered


@pytest.mark.parametrize(
    ("sparse", "edit"),
    [
        (False, {"id": 999}),
        (False, {"tile_id": 2**40}),
        (False, {"splitk_num": 4, "reduction_scheme": 4}),  # rounds partial sums
        (False, {"unknown": 1}),
        (True, {"config_id": 999}),
        (True, {"config_id": -1}),
    ],
)
def test_stored_configuration_is_checked_again(random, store_file, sparse, edit):
    a, b = draw(random, (16, 2048), BF16), pruned(draw(random, (16, 2048), BF16)).T
    in_a_new_process(a, b, sparse)

    def edited(entry):
        return entry | edit if {"id", "config_id"} & entry.keys() else entry

    store_file.write_text(json.dumps(json.loads(store_file.read_text(), object_hook=edited)))
    second = in_a_new_process(a, b, sparse)
    assert second[2] > 0 and not all(
        f"{k}={v} " in second[0].replace(",", " ") for k, v in edit.items()
    )
    assert_close(second[1], product(a, b))
