"""`ltbind check`."""

import json
import os
import subprocess
import sys

import pytest

from ltbind import lt
from ltbind.__main__ import main
from ltbind._binding.library import faults, loading
from ltbind._commands import crashes
from ltbind._commands.check import cases
from ltbind._runtime.device import driver
from scripts import faults_page
from tests.support.posing import posing


@pytest.fixture(autouse=True)
def _own_variables(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    monkeypatch.setenv("LTBIND_TUNING_STORE", "off")


def as_json(capsys, *arguments):
    status = main(["check", "--json", *arguments])
    captured = capsys.readouterr()
    assert not captured.err  # no progress bar, since this is no terminal
    return status, json.loads(captured.out)


def statuses(report):
    return {fault["name"]: fault["status"] for fault in report["faults"]}


def test_every_row_has_a_case_unless_no_array_call_can_meet_it():
    names = [fault.name for fault in faults.TABLE]
    assert len(names) == len(set(names))
    assert set(names) ^ set(cases.FAULTS) == {
        "captured-heuristic",
        "grouped-scalars",
        "grouped-empty",
        "grouped-blackwell",
        "nvfp4-d-scale",
        "nvfp4-bias",
    }


def test_the_manual_lists_the_rows():
    assert faults_page.text() in faults_page.PAGE.read_text(), "run python -m scripts.faults_page"


def test_all_is_right_and_the_faults_are_found(emulated, capsys):
    status, report = as_json(capsys)
    assert (status, report["wrong"], report["right"]) == (0, [], len(cases.CASES) - 1)
    assert [case["case"] for case in report["not_run"]] == ["sparse-float32-hang"]
    assert (report["capability"], report["releases"]["cuBLASLt"]) == ("9.0", "13.1.0")
    found = statuses(report)
    assert found["split-k-tail"] == found["tf32-override"] == "present, avoided"
    assert found["sparse-float32-hang"] == "listed, not run"
    assert (found["zero-c-scale"], found["vector-bias"]) == ("listed, avoided", "not listed")


@pytest.mark.gpu
def test_the_command_on_a_gpu():
    env = {name: value for name, value in os.environ.items() if name != "NVIDIA_TF32_OVERRIDE"}
    command = [sys.executable, "-m", "ltbind", "check", "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    report = json.loads(done.stdout)
    assert (done.returncode, report["wrong"]) == (0, [])
    assert len(report["not_run"]) <= 1 and statuses(report)["tf32-override"] == "present, avoided"


def test_a_fault_without_a_way_round_names_the_release_that_lacks_it(capsys):
    with posing(cublaslt=(12, 9, 1)):
        assert main(["check", "--only", "int8-sums"]) == 0
    text = capsys.readouterr().out
    assert "listed, no way round  int8-sums " in text
    assert "fixed in 13.0.2" in text


def test_a_wrong_result_comes_with_its_call(emulated, capsys):
    with faults.ignoring(faults.SPLIT_K_TAIL):
        assert main(["check", "--only", "split-k-tail"]) == 1
    text = capsys.readouterr().out
    assert "WRONG split-k-tail: 4,096 of 4,096 elements are wrong" in text
    assert "matmul(<bfloat16[64, 15361] strides [1, 64]>, <bfloat16[15361, 64]>, out=" in text
    assert "ltbind check --only split-k-tail" in text


def test_a_lost_context_ends_the_check(emulated, capsys):
    emulated.emulation.fail("cublasLtMatmul", lt.Status.EXECUTION_FAILED)
    emulated.emulation.fail("cuCtxSynchronize", driver.Status.ILLEGAL_ADDRESS)
    status, report = as_json(capsys)
    assert (status, len(report["wrong"]), len(report["not_run"])) == (1, 1, len(cases.CASES) - 1)
    assert "EXECUTION_FAILED" in report["wrong"][0]["why"]


def test_a_product_without_an_algorithm_is_a_failure(emulated, capsys):
    emulated.emulation.fail("cublasLtMatmulAlgoGetHeuristic", lt.Status.NOT_SUPPORTED, times=100)
    status, report = as_json(capsys, "--only", "dense/float16/plain")
    assert status == 1 and "has no algorithm" in report["wrong"][0]["why"]


def test_without_a_gpu_it_cannot_run(emulated, capsys):
    emulated.emulation.fail("cuInit", driver.Status.NO_DEVICE)
    status, report = as_json(capsys)
    assert status == 2 and "no usable GPU" in report["cannot_run"]


def test_a_case_whose_library_crashes_as_it_loads_says_so(emulated, capsys, monkeypatch):
    place = f"/opt/libcusparseLt.so.0: {crashes.WORDS} ended with SIGSEGV"

    def load(trial):
        with loading.refusing({"cusparselt": place}):
            loading.load(loading.SOURCES["cusparselt"], oldest=(0, 0, 0))

    monkeypatch.setitem(cases.CASES, "sparse/int8/plain", load)
    _, report = as_json(capsys, "--only", "sparse/int8/plain")
    (case,) = report["not_run"]
    assert case["why"].startswith("cuSPARSELt cannot be loaded. ") and case["why"].endswith(place)


def test_an_unknown_case_gets_a_hint(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "--only", "zero-alfa"])
    assert "Did you mean 'zero-alpha'" in capsys.readouterr().err


def test_a_terminal_gets_a_progress_bar(emulated, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["check", "--only", "transform"]) == 0
    assert "0/1" in capsys.readouterr().err
