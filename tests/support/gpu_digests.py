"""The digest of each CUDA source as it last passed on a GPU, and the option that renews them.

The emulator runs twins, so without a GPU no test sees a fault in CUDA source. What can be seen is
that a source has changed since a GPU last ran it.
"""

import hashlib
import json
import re
from pathlib import Path

import pytest

import ltbind
from ltbind._runtime.jit import sources

PACKAGE = Path(ltbind.__file__).parent
ROOT = Path(__file__).parents[2]
RECORD = ROOT / "tests/kernels/passed_on_gpu.json"
OPTION = "--renew-digests"

# By a source's folder: the files whose tests must all pass before its digest is renewed.
TESTS = {
    "_kernels/conv": [
        "tests/api/test_conv2d.py",
        "tests/api/test_operators_on_gpu.py",
        "tests/kernels/test_conv_kernels.py",
    ],
    "_kernels/dequantize": [
        "tests/api/test_linear.py",
        "tests/kernels/test_dequantize.py",
        "tests/product/test_inputs.py",
        "tests/product/test_routes.py",
    ],
    "_kernels/few_rows": [
        "tests/api/test_grouped.py",
        "tests/api/test_linear.py",
        "tests/product/test_microscaled.py",
        "tests/product/test_routes.py",
    ],
    "_kernels/finish": ["tests/api/test_linear.py", "tests/api/test_matmul.py"],
    "_kernels/gather": ["tests/api/test_embedding.py", "tests/api/test_operators_on_gpu.py"],
    "_kernels/grouped": ["tests/api/test_grouped.py"],
    "_kernels/quantize": [
        "tests/api/test_quantize_formats.py",
        "tests/api/test_quantized.py",
        "tests/kernels/test_quantize_kernels.py",
        "tests/kernels/test_quantize_micro.py",
    ],
    "_kernels/rank": ["tests/api/test_sparse.py", "tests/product/test_not_finite.py"],
    "_kernels/routing": ["tests/api/test_mixture.py", "tests/kernels/test_routing_kernels.py"],
    "_kernels/sweep": ["tests/api/test_training.py"],
    "_kernels/tile_scales": ["tests/kernels/test_tile_scales.py"],
    "_kernels/tiled": [
        "tests/api/test_grouped.py",
        "tests/product/test_microscaled.py",
        "tests/product/test_tiled.py",
    ],
    "_runtime/plan": ["tests/api/test_matmul.py"],
}

_TOKEN = re.compile(r'"(?:\\.|[^"\\])*"|\w+|\+\+|--|->|&&|\|\||<<|>>|[-+*/%&|^<>=!]=|\S')


def cuda_files():
    """The sources of kernels, by their paths in the package. They include the headers."""
    return sorted(path.relative_to(PACKAGE).as_posix() for path in PACKAGE.rglob("*.cu"))


def tests_of(file):
    return TESTS[file.rpartition("/")[0]]


def digest(file):
    """Of the source with its headers. Comments and white space do not count."""
    tokens = []
    for line in sources.without_comments(file).replace("\\\n", "").splitlines():
        tokens += _TOKEN.findall(line)
        if line.lstrip().startswith("#"):
            tokens.append("\n")  # which ends a directive
    return hashlib.sha256(" ".join(tokens).encode()).hexdigest()


def recorded():
    return json.loads(RECORD.read_text())


def add_option(parser):
    parser.addoption(
        OPTION,
        metavar="PATH",
        help=f"with --gpu: write {RECORD.name} there, renewed for each kernel whose tests passed",
    )


def configure(config):
    """Under pytest-xdist, the first process hears of all results, and so it alone writes."""
    path = config.getoption(OPTION)
    if not path or hasattr(config, "workerinput"):
        return
    if not config.getoption("--gpu"):
        raise pytest.UsageError(f"{OPTION} needs --gpu")
    choosers = ("keyword", "markexpr", "deselect", "lf", "stepwise", "maxfail", "setuponly")
    names_tests = any("::" in argument for argument in config.args)
    if names_tests or any(config.getoption(name, None) for name in choosers):
        raise pytest.UsageError(
            f"{OPTION} needs whole files: choose no tests, and do not stop early"
        )
    config.pluginmanager.register(Renewal(Path(path).resolve()))


class Renewal:
    """A plugin that notes which files of tests pass, and renews digests at the session's end."""

    def __init__(self, path):
        self._path = path
        self._tested = {file: digest(file) for file in cuda_files()}
        self._passed, self._failed = set(), set()
        self._summary = "The session did not run to its end, so no digest was renewed."

    def pytest_runtest_logreport(self, report):
        test_file = report.nodeid.partition("::")[0]
        if report.failed:
            self._failed.add(test_file)
        elif report.passed and report.when == "call":
            self._passed.add(test_file)

    def pytest_sessionfinish(self, session, exitstatus):
        has_ended = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        if not has_ended or session.shouldstop or session.shouldfail:
            return
        before, digests, lines = recorded(), {}, [f"Wrote {self._path}."]
        for file, tested in self._tested.items():
            missing = set(tests_of(file)) - (self._passed - self._failed)
            digests[file] = before.get(file) if missing else tested
            if digests[file] != tested:
                lines.append(f"{file} still needs {', '.join(sorted(missing))} to pass.")
        self._path.write_text(json.dumps(digests, indent=2) + "\n")
        self._summary = "\n".join(lines)

    def pytest_terminal_summary(self, terminalreporter):
        terminalreporter.write_line(self._summary)
