"""The driver double, over a made-up driver that has code for one kernel and none for another."""

import os
import shutil
import subprocess
import sys

import pytest

from ltbind import lt
from ltbind._binding.generated import nvrtc_api as nvrtc
from ltbind._commands.check.trial import Wrong
from ltbind.testing._lt import matmul, rules
from ltbind.testing._lt.library import NOT_SUPPORTED
from tests.other_cards import double, judging
from tests.other_cards.__main__ import tasks_for
from tests.support.posing import posing

DRIVER = """
#include <dlfcn.h>
#include <string.h>
static long launches, handles = 4096;
long real_launches(void) { return launches; }
int cuDeviceGetAttribute(int* value, int attribute, int device) { *value = 9; return device; }
int cuModuleLoad(long* module, const char* path) { *module = ++handles; return 0; }
int cuModuleGetFunction(long* function, long module, const char* name) {
    *function = ++handles;
    return strcmp(name, "foreign") ? 0 : 209;
}
int cuLaunchKernelEx(void* config, long function, void* parameters, void* extra) {
    return ++launches, 0;
}
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* outcome) {
    *function = dlsym(dlopen("libcuda_real.so", RTLD_NOW), name);
    return 0;
}
"""

PROGRAM = """
from ctypes import *
from tests.other_cards.double import skipped_launches

def ask(name, *types):
    address = c_void_p()
    CDLL("libcuda.so.1").cuGetProcAddress_v2(name, byref(address), 13000, c_long(0), None)
    return CFUNCTYPE(c_int, *types)(address.value)

value, function = c_int(), c_void_p()
for attribute in (75, 76, 16, 38):
    ask(b"cuDeviceGetAttribute", c_void_p, c_int, c_int)(byref(value), attribute, 0)
    print(value.value)
for name in (b"native", b"foreign"):
    ask(b"cuModuleGetFunction", c_void_p, c_void_p, c_char_p)(byref(function), None, name)
    status = ask(b"cuLaunchKernelEx", *[c_void_p] * 4)(None, function, None, None)
    print(status, ask(b"real_launches")(), skipped_launches())
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc on Linux")
def test_the_double_reports_its_card_and_skips_what_does_not_load(tmp_path):
    if not nvrtc.library.has("nvrtcVersion"):
        pytest.skip("needs NVRTC")
    real, log = tmp_path / "driver.so", tmp_path / "launches.txt"
    build = ["gcc", "-shared", "-fPIC", "-x", "c", "-", "-o", real, "-Wl,-soname,libcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    variables = double.Double(tmp_path, real, (9, 0)).environment(double.CARDS["RTX4090"])
    variables |= {"DOUBLE_LOG": str(log), "PYTHONPATH": os.pathsep.join(sys.path)}
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], env=os.environ | variables)
    assert said.decode().splitlines() == ["8", "9", "128", "9", "0 1 0", "0 1 1"]
    assert log.read_text() == "launched native\nskipped foreign\n"


@pytest.mark.parametrize(
    ("error", "skips", "outcome"),
    [
        (None, 0, judging.RIGHT),
        (None, 1, judging.PLANNED),
        (Wrong, 1, judging.PLANNED),
        (Wrong, 0, Wrong),
        (AssertionError, 0, AssertionError),
        (RuntimeError, 1, RuntimeError),
    ],
)
def test_only_a_skipped_kernel_excuses_a_wrong_number(monkeypatch, error, skips, outcome):
    def run():
        if error:
            raise error
        return judging.RIGHT

    monkeypatch.setattr(double, "load_own_kernels", lambda: None)
    monkeypatch.setattr(double, "skipped_launches", iter([5, 5 + skips]).__next__)
    with posing((8, 0)):
        if isinstance(outcome, str):
            assert judging.judged("A100", run) == outcome
        else:
            with pytest.raises(outcome):
                judging.judged("A100", run)
        with pytest.raises(RuntimeError, match="sees no B200"):
            judging.judged("B200", run)


@pytest.mark.parametrize("name", ["mxfp8/epilogue", "nvfp4/batches", "nvfp4/linear/40"])
def test_a_self_check_whose_kernel_is_skipped_does_not_hide_the_library(monkeypatch, name):
    skipped = []
    monkeypatch.setattr(matmul, "_run", lambda gpu, call, *_: skipped.append(call))
    monkeypatch.setattr(double, "skipped_launches", lambda: len(skipped))
    monkeypatch.setattr(double, "load_own_kernels", lambda: None)
    with posing((10, 0)):
        assert judging.CheckCase("B200", name)() == judging.PLANNED
    *checks, own = skipped
    assert checks and own.is_microscaled and own.d.rows == 328


@pytest.fixture
def no_skips(monkeypatch):
    monkeypatch.setattr(double, "skipped_launches", lambda: 0)
    monkeypatch.setattr(double, "load_own_kernels", lambda: None)


@pytest.mark.parametrize(
    "is_refused",
    [lambda call: True, lambda call: call.d.rows == 328, lambda call: call.desc.bias],
    ids=["the self-check", "the product", "its epilogue"],
)
def test_no_other_route_hides_that_a_b200_refuses_a_descriptor(monkeypatch, no_skips, is_refused):
    check = rules.check

    def check_more(call):
        check(call)
        rules.require(not (call.is_microscaled and is_refused(call)), NOT_SUPPORTED, "no")

    monkeypatch.setattr(rules, "check", check_more)
    with posing((10, 0)), pytest.raises(RuntimeError, match=r"no algorithm for m=169 .*e2m1"):
        judging.CheckCase("B200", "nvfp4/epilogue")()
    with posing((12, 0)):
        assert judging.CheckCase("RTX5090", "nvfp4/epilogue")() == judging.RIGHT


def test_nor_that_its_self_check_fails(no_skips):
    with posing((10, 0)) as gpu:
        gpu.emulation.fail("cublasLtMatmul", lt.Status.INVALID_VALUE)
        with pytest.raises(RuntimeWarning, match="failed with INVALID_VALUE"):
            judging.CheckCase("B200", "mxfp8/plain")()


def test_words_choose_among_the_tasks():
    names = list(map(str, tasks_for("B200", 0, 16, words=("nvfp4", "microscaled"))))
    assert {"check nvfp4/plain", "check nvfp4-rows", "microscaled 1"} <= set(names)
    assert all("nvfp4" in name or "microscaled" in name for name in names)


def test_every_case_of_the_check_is_a_task():
    tasks = tasks_for("A100", first_seed=10, count=16)
    cases = [task for task in tasks if isinstance(task, judging.CheckCase)]
    problems = [task for task in tasks if isinstance(task, judging.StressProblem)]
    assert {"int8-c-pitch", "transform"} <= {task.name for task in cases}
    assert [task.seed for task in problems if task.family == "layers"] == [10, 11]
