"""The wheel is small, pure and complete, and works away from the checkout."""

import ast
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


@pytest.fixture(scope="module")
def shipped_files(wheel):
    """By name, with the inner archive opened."""
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    parts = files.pop("ltbind/_packed").split(b"\0")
    inner = zip(parts[::2], parts[1::2], strict=True)
    return files | {f"ltbind/{name.decode()}": text for name, text in inner}


def searching_first(*folders):
    """An environment that finds these before the dependencies, wherever those are."""
    paths = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


def test_it_is_one_pure_wheel_under_300_kb(wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    assert wheel.stat().st_size < 300_000


def test_it_holds_both_packages_whole_and_nothing_else(shipped_files):
    names = set(shipped_files)
    sources = {
        path.relative_to(ROOT / parent).as_posix()
        for parent in ("bindings", "dynload")
        for path in (ROOT / parent).rglob("*")
        if path.suffix in (".py", ".pyi", ".cu", ".cuh", ".json", ".typed")
    }
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert {"ltbind/py.typed", "ltbind_dynload/py.typed"} <= names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)


def statements(source, typed):
    """The code with its line numbers, apart from docstrings and what stands in for them."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.arg | ast.FunctionDef) and not typed:
            node.annotation = node.returns = None
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [
                child
                for child in node.body
                if not isinstance(child, ast.Pass)
                and not (isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant))
            ]
    return ast.dump(tree), [node.lineno for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def test_its_code_is_that_of_the_checkout_line_for_line(wheel, shipped_files):
    with zipfile.ZipFile(wheel) as archive:
        seen_by_type_checkers = archive.namelist()
    for name in (name for name in shipped_files if ".dist-info/" not in name):
        parent = "dynload" if name.startswith("ltbind_dynload") else "bindings"
        shipped, source = shipped_files[name], (ROOT / parent / name).read_bytes()
        if name.endswith((".cu", ".cuh")):
            code = [line.partition(b"//")[0].rstrip() for line in source.splitlines()]
            assert shipped.splitlines() == code, name
        else:
            typed = name in seen_by_type_checkers
            assert statements(shipped, typed) == statements(source, typed), name


def test_its_inner_archive_gives_the_emulator_the_commands_and_the_kernels(wheel, tmp_path):
    code = """
import sys, numpy as np, ltbind, ltbind.testing
from ltbind._commands import tune
from ltbind._commands.check import run
assert run.__file__.startswith(sys.argv[1])
with ltbind.testing.emulate():
    x = np.ones((1, 8, 4, 4), "f2")
    assert (ltbind.conv2d(x, np.ones((8, 8, 3, 3), "f2")) == 72).all()
    assert ltbind.embedding(np.array([0]), x[0, 0]).sum() == 4
    assert ltbind.grouped_matmul(x[0, 0], x[0], np.arange(8) // 2).sum() == 48"""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    env = searching_first(tmp_path)
    subprocess.run([sys.executable, "-c", code, tmp_path], env=env, check=True, timeout=60)


def test_it_keeps_every_public_docstring(wheel, tmp_path):
    code = """
import inspect, json, sys, ltbind
from interface import public
texts = {}
for module in public.MODULES:
    texts[module] = __import__(module, fromlist=["_"]).__doc__
    for name, value in public.exported(module).items():
        kind = value if inspect.isclass(value) else type(value)
        for key, member in {"": value, **public.members(kind)}.items():
            texts[f"{module}.{name}.{key}"] = inspect.getdoc(member)
print(json.dumps([ltbind.__file__, texts]))"""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)

    def read(*folders):
        env = searching_first(*folders)
        return json.loads(subprocess.check_output([sys.executable, "-c", code], env=env))

    (path, shipped), (_, written) = read(tmp_path, ROOT / "tests"), read(ROOT / "tests")
    assert path.startswith(str(tmp_path))
    assert shipped == written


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
