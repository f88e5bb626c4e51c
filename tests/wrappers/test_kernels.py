"""The kernels compile, for Hopper and for the oldest GPUs that CUDA 13 knows. No GPU is needed."""

import pytest

from ltbind._runtime.kernels import compile_cubin


@pytest.mark.parametrize("capability", [(9, 0), (7, 5)], ids=str)
@pytest.mark.parametrize(
    ("file", "defines"),
    [
        ("_runtime/cu/elementwise.cu", {"BYTES": 1}),
        ("_runtime/cu/elementwise.cu", {"BYTES": 16, "REAL": "float"}),
        ("_runtime/cu/elementwise.cu", {"REAL": "double"}),
        ("_ops/cu/quantize.cu", {"X_CODE": 14, "VALUE_CODE": 28}),
    ],
    ids=str,
)
def test_compiles(file, defines, capability):
    pytest.importorskip("cupy")
    assert compile_cubin(file, capability, *defines.items()).startswith(b"\x7fELF")
