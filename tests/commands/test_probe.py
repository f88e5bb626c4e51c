"""The probe, as a function and as a command."""

import ctypes.util
import json
import os
import shutil
import subprocess
import sys
from importlib import metadata

import pytest

import ltbind
from ltbind import lt, splt
from ltbind.__main__ import main
from ltbind._binding.library import faults
from ltbind._binding.library.features import FEATURES
from ltbind._binding.library.libraries import cublaslt, cusparse, cusparselt
from ltbind.testing import emulate


def release(library, version):
    """Stand in for one pinned release, with the exports that are on record for it."""
    pinned = next(each for each in library._facts.RELEASES if each[: len(version)] == version)
    exports = {name: print for name, have in library._facts.EXPORTS.items() if pinned in have}
    return library._substituted(exports.get, pinned, "/opt/library.so")


@pytest.fixture
def installed():
    with release(cublaslt, (13, 1)), release(cusparselt, (0, 8)), release(cusparse, ()):
        yield


def features(library, version):
    with release(library, version):
        return {name for name in library._features if library.has(name)}


def exit_status(*names, options=()):
    """Of the probe, with these requirements."""
    requirements = [f"--require={name}" for name in names]
    return main(["probe", *options, *requirements])


def test_features_follow_the_releases():
    base = {"fp8", "fast_accum", "training_epilogues", "heuristics_cache"}
    assert features(cublaslt, (11, 11)) == features(cublaslt, (12, 4)) == base
    assert features(cublaslt, (12, 8)) - base == {"mxfp8", "nvfp4"}
    assert features(cublaslt, (12, 9)) >= {"vector_scales", "block_scales"}
    late = {"grouped_gemm", "batch_invariance_flags"}
    assert set(FEATURES["cublaslt"]) - features(cublaslt, (13, 1)) == late
    assert set(FEATURES["cublaslt"]) - features(cublaslt, (13, 2)) == {"batch_invariance_flags"}
    assert features(cublaslt, (13, 8)) == features(cublaslt, (13, 11)) == set(FEATURES["cublaslt"])
    assert features(cusparselt, (0, 6)) == {"sparse", "sparse_fp8", "sparse_vector_scales"}
    assert "sparse_error_strings" not in features(cusparselt, (0, 7))
    assert features(cusparselt, (0, 10)) == set(FEATURES["cusparselt"])


def test_json_is_what_the_function_returns(installed, capsys):
    assert main(["probe", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == ltbind.probe()
    assert list(report["libraries"]) == ["cublasLt", "cusparseLt"]
    dense = report["libraries"]["cublasLt"]
    assert (dense["found"], dense["path"], dense["tried"]) == (True, "/opt/library.so", [])
    assert dense["version"] == "13.1.0"
    assert dense["symbols"].keys() == cublaslt._facts.EXPORTS.keys()
    assert dense["symbols"]["cublasLtMatmul"] is True
    assert dense["symbols"]["cublasLtGroupedMatrixLayoutCreate"] is False
    assert dense["features"]["grouped_gemm"] is False


def test_the_text_names_versions_features_and_missing_functions(installed, capsys):
    assert main(["probe"]) == 0
    lines = [" ".join(line.split()[:2]) for line in capsys.readouterr().out.splitlines()]
    expected = {"cublasLt 13.1.0", "cusparseLt 0.8.0", "yes fp8", "no grouped_gemm"}
    assert expected | {"no cublasLtGroupedMatrixLayoutCreate"} <= set(lines)


def test_requirements_of_every_kind(installed, capsys):
    names = ["cublasLtMatmul", "cublasLtMatmulDescInit", "lt.matmul", "splt.matmul_plan_init"]
    names += ["CUBLASLT_EPILOGUE_GELU", "cusparseGetErrorString", "block_scales", "sparse_fp8"]
    assert exit_status(*names) == 0
    assert capsys.readouterr().err == ""


def test_absent_requirements_exit_1_and_leave_the_json_intact(installed, capsys):
    names = ["grouped_gemm", "fp8", "lt.grouped_matrix_layout_create"]
    assert exit_status(*names, options=["--json"]) == 1
    out, err = capsys.readouterr()
    assert json.loads(out) == ltbind.probe()
    assert [line.split()[-1] for line in err.splitlines()] == names[::2]


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("lt.matmull", "'lt.matmul'"),
        ("matmul", "'lt.matmul'"),
        ("FP8", "'fp8'"),
        ("", "not a C"),
        ("cublas>=12.9", "Did you mean 'cublasLt'"),
        ("fp8>=1", "take a bound"),
        (">=12.9", "take a bound"),
        ("capability", "like capability>=8.9"),
        ("cublasLt=12.9", "needs one of >="),
        ("cublasLt~=12.9", "needs one of >="),
        ("cublasLt=>12.9", "needs one of >="),
        ("cublasLt>=", "like cublasLt>=12.9"),
        ("cublasLt>=12.x", "like cublasLt>=12.9"),
        ("cublasLt>=12,<13", "like cublasLt>=12.9"),
        ("cublasLt>=13.1.0.3", "up to 3 numbers"),
        ("capability>=89", "like capability>=8.9"),
        ("capability>=8.9.0", "up to 2 numbers"),
        ("driver>=580", "the CUDA version that it supports"),
    ],
)
def test_an_unknown_requirement_exits_2(capsys, name, hint):
    with pytest.raises(SystemExit) as caught:
        main(["probe", "--require", "grouped_gemm", "--require", name])
    assert caught.value.code == 2
    assert hint in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--json", "--require=sparse"])
def test_the_command_without_the_libraries(tmp_path, option):
    env = os.environ | {"LTBIND_CUBLASLT": str(tmp_path), "LTBIND_CUSPARSELT": str(tmp_path)}
    command = [sys.executable, "-m", "ltbind", "probe", option]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    if option == "--json":
        dlls = "cusparseLt_13.dll or cusparseLt.dll"
        wanted = dlls if sys.platform == "win32" else "libcusparseLt.so*"
        tried = f"LTBIND_CUSPARSELT: {tmp_path}: no {wanted} in it"
        report = json.loads(done.stdout)["libraries"]["cusparseLt"]
        assert (done.returncode, report) == (0, {"found": False, "tried": [tried]})
    else:
        assert done.returncode == 1
        assert "cusparseLt: not found" in done.stdout
        assert "pip install" in done.stdout


def test_a_reader_that_has_left_is_no_error():
    read, write = os.pipe()
    os.close(read)
    command = [sys.executable, "-m", "ltbind", "probe"]
    with open(write, "wb") as pipe:
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")


def test_the_real_library_describes_itself():
    report = ltbind.probe()["libraries"]["cublasLt"]
    if not report["found"]:
        pytest.skip("cuBLASLt is not installed")
    major, minor, patch = map(int, report["version"].split("."))
    assert cublaslt.raw.cublasLtGetVersion() == major * 10000 + minor * 100 + patch
    assert os.path.isfile(report["path"])
    assert report["symbols"]["cublasLtMatmul"]


def test_the_emulator_is_a_healthy_gpu(emulated, capsys):
    names = ("gpu", "driver", "cublasLt", "cusparseLt")
    assert exit_status(*names) == 0
    assert "GPU 0: " in capsys.readouterr().out
    assert [gpu["capability"] for gpu in ltbind.probe()["gpus"]] == ["9.0"]


@pytest.mark.parametrize(
    ("bound", "is_met"),
    [
        ("cublasLt>=12.9", True),
        ("cublasLt >= 12.9.1", True),
        ("cublasLt>=12.9.2", False),
        ("cublasLt>=12.10", False),
        ("cublasLt>12.9", False),
        ("cublasLt<=12.9", True),
        ("cublasLt<13", True),
        ("cublasLt==12.9", True),
        ("cublasLt!=12", False),
        ("cusparseLt>=0.8", True),
        ("cusparseLt>=0.11", False),
        ("capability>=8.9", True),
        ("capability==10", True),
        ("capability>10.3", False),
        ("driver>=12.8", True),
    ],
)
def test_a_bound_compares_as_many_numbers_as_it_has(capsys, bound, is_met):
    with emulate(cublaslt="12.9.1", cusparselt="0.10", capability=(10, 3)):
        assert exit_status(bound) == (0 if is_met else 1)
    assert (f"required but absent: {bound} (" in capsys.readouterr().err) != is_met


@pytest.mark.parametrize(
    ("feature", "setting", "runs"),
    [
        ("fp8", {"capability": (7, 5)}, False),
        ("fp8", {"capability": (8, 9)}, True),
        ("fp8", {"capability": (8, 9), "cublaslt": "12.1.0"}, False),
        ("fast_accum", {"capability": (8, 6)}, False),
        ("vector_scales", {}, True),
        ("vector_scales", {"capability": (8, 9)}, False),
        ("block_scales", {"capability": (10, 0)}, False),
        ("grouped_gemm", {"cublaslt": "13.3"}, False),
        ("grouped_gemm", {"cublaslt": "13.4"}, True),
        ("grouped_gemm", {"cublaslt": "13.2", "capability": (11, 0)}, True),
        ("grouped_gemm", {"cublaslt": "13.11", "capability": (12, 0)}, False),
        ("training_epilogues", {"capability": (7, 5)}, True),
        ("sparse", {"capability": (7, 5)}, False),
        ("sparse", {"capability": (12, 0), "cusparselt": "0.6.2"}, False),
        ("sparse_fp8", {"capability": (8, 9)}, True),
        ("sparse_fp8", {"capability": (8, 9), "cusparselt": "0.7.1"}, False),
    ],
    ids=str,
)
def test_beside_gpu_a_feature_needs_a_gpu_that_runs_it(capsys, feature, setting, runs):
    with emulate(**setting):
        assert exit_status(feature) == 0
        assert exit_status(feature, "gpu") == exit_status("gpu", feature) == (0 if runs else 1)
    out, err = capsys.readouterr()
    line = next(line for line in out.splitlines() if line.split()[:2] == ["yes", feature])
    assert line.endswith("(not on these GPUs)") != runs
    assert ("no listed GPU can run it: found compute capability" in err) != runs


@pytest.mark.parametrize("feature", ["mxfp8", "nvfp4"])
def test_microscaling_runs_on_blackwell(feature):
    runs_on = FEATURES["cublaslt"][feature].runs_on
    assert runs_on((10, 0), (12, 8, 3)) and runs_on((12, 0), (12, 8, 4))
    assert not runs_on((9, 0), (13, 11, 0)) and not runs_on((12, 0), (12, 8, 3))


@pytest.mark.parametrize(
    ("cublaslt", "capability", "cures"),
    [
        ("13.1.0", (9, 0), {}),
        ("13.1.0", (10, 0), {"tensor-memory": '"nvidia-cublas>=13.1.1"'}),
        ("13.1.1", (10, 0), {}),
        ("13.2.1", (11, 0), {"tensor-memory": '"nvidia-cublas>=13.2.2"'}),
        ("13.1.1", (12, 0), {"geforce-access": '"nvidia-cublas>=13.3"'}),
        ("12.9.3", (7, 0), {"int8-sums": "No release for this GPU"}),
        (
            "12.1.3",
            (9, 0),
            {"int8-sums": "CUDA 13 and needs driver 580", "hopper-sigfpe": "cublas-cu12>=12.4.5"},
        ),
    ],
)
def test_a_fault_with_no_way_round_is_a_problem(capsys, cublaslt, capability, cures):
    with emulate(cublaslt=cublaslt, capability=capability):
        problems = ltbind.probe()["problems"]
        assert exit_status("gpu") == 0
    assert [problem["fault"] for problem in problems] == list(cures)
    assert [x for x in problems if cures[x["fault"]] not in x["cure"]] == []
    assert ("No problems found" in capsys.readouterr().out) == (not cures)


def test_a_library_lists_its_own_faults():
    with emulate(cublaslt="13.1.0", cusparselt="0.8.0") as emulation:
        anywhere = {fault.name: fault for fault in lt.library.faults()}
        on_ampere = {fault.name for fault in lt.library.faults((8, 0))}
        assert lt.library.faults(capability="12.0") == lt.library.faults([12, 0])
        sparse = {fault.name for fault in splt.library.faults((9, 0))}
        assert not emulation.calls, "no GPU is asked"
    assert {"split-k-tail", "tensor-memory", "zero-alpha"} <= anywhere.keys()
    assert "vector-bias" not in anywhere and not anywhere.keys() & sparse
    assert "zero-alpha" in on_ampere and not {"split-k-tail", "tensor-memory"} & on_ampere
    assert "sparse-float32-hang" in sparse
    name, what, has_way_round = anywhere["split-k-tail"]
    assert (name, has_way_round) == ("split-k-tail", True)
    assert what == f"Wrong result. {faults.SPLIT_K_TAIL.condition}"
    assert anywhere["tensor-memory"].has_way_round is False


@pytest.mark.parametrize(
    ("capability", "error"),
    [(90, TypeError), (9.0, TypeError), (("9", "0"), TypeError)]
    + [(x, ValueError) for x in ((9,), (9, 0, 0), (-9, 0), (True, False), "90", "sm_90", "")],
)
def test_faults_names_a_bad_capability(capability, error):
    with emulate(), pytest.raises(error, match=r"capability must be like \(9, 0\)"):
        lt.library.faults(capability)


@pytest.mark.parametrize("with_builtins", [True, False])
def test_the_real_nvrtc_is_tried_without_the_kernel_cache(tmp_path, with_builtins):
    found = ltbind.probe()["nvrtc"]
    if not found["found"] or found["via"] != "wheels" or sys.platform != "linux":
        pytest.skip("needs NVRTC from a Linux wheel")
    if not with_builtins and ctypes.util.find_library("nvrtc-builtins"):
        pytest.skip("the system has the builtins, where any copy of NVRTC finds them")
    path = found["path"] if with_builtins else shutil.copy(found["path"], tmp_path)
    cache = tmp_path / "cache"
    env = os.environ | {"LTBIND_NVRTC": path, "LTBIND_CACHE_DIR": str(cache), "LD_LIBRARY_PATH": ""}
    command = [sys.executable, "-m", "ltbind", "probe", "--json", "--require=nvrtc"]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    report = json.loads(done.stdout)
    assert report["nvrtc"]["compiles"] == (done.returncode == 0) == with_builtins
    assert ("libnvrtc-builtins" in str(report["problems"])) != with_builtins
    assert not cache.exists()


def test_the_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"ltbind {metadata.version('ltbind')}\n"
    assert ltbind.probe()["version"] == ltbind.__version__ == metadata.version("ltbind")


@pytest.mark.gpu
def test_a_child_forked_after_the_probe_can_use_the_gpu():
    code = """
import os, numpy as np, ltbind
assert ltbind.probe()["gpus"]
if not os.fork():
    x = np.ones((8, 8), np.float32)
    os._exit(int((ltbind.matmul(x, x) != 8).any()))
assert os.wait()[1] == 0"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
