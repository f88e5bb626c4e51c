"""The wheel is small, pure and complete, and works away from the checkout."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import _cffi_backend
import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    builder = WheelBuilder(str(ROOT))
    (path,) = builder.build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    return Path(path)


def test_it_is_one_pure_wheel_under_300_kb(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert wheel.stat().st_size < 300_000


def test_it_holds_both_packages_whole_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    sources = {
        path.relative_to(ROOT / parent).as_posix()
        for parent in ("bindings", "dynload")
        for path in (ROOT / parent).rglob("*")
        if path.suffix in (".py", ".pyi", ".cu", ".cuh", ".json", ".typed")
    }
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert {"ltbind/py.typed", "ltbind_dynload/py.typed"} <= names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def test_its_command_runs_without_the_checkout_and_without_the_generator(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    code = """
import sys
from importlib.metadata import distribution
sys.modules["pycparser"] = sys.modules["pcpp"] = None
from ltbind import descriptors, lt, splt
assert lt.__file__.startswith(sys.path[1]), lt.__file__
(script,) = distribution("ltbind").entry_points
sys.exit(script.load()(["probe", "--json"]))"""
    # Without `site`, the editable install of the checkout is not on the path.
    folders = [tmp_path, Path(_cffi_backend.__file__).parent]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
    command = [sys.executable, "-S", "-c", code]
    done = subprocess.run(command, cwd="/", env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert list(json.loads(done.stdout)["libraries"]) == ["cublasLt", "cusparseLt"]
