"""What is read from the text of a CUDA source: its headers, its structs, and how it may start."""

from uuid import uuid4

import pytest

from ltbind._runtime.jit import sources
from ltbind._runtime.jit.parameters import parameters_of
from tests.support.gpu_digests import cuda_files


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Adds a source, under a name that no cache has seen."""
    monkeypatch.setattr(sources, "files", lambda _: tmp_path)

    def written(text):
        path = tmp_path / f"{uuid4()}.cu"
        path.write_text(text)
        return path.name

    return written


def test_a_header_is_inlined_once(write):
    first = write("int first;")
    second = write(f'#include "{first}"\nint second;')
    file = write(f'#include "{second}"  // a remark\n#include "{first}"\n#include "{second}"\n')
    assert sources.source(file).split() == ["int", "first;", "int", "second;"]


def test_declarations_may_span_lines(write):
    file = write("""
EXPORTED enum Array : int {
    X,  // a remark; with a *
    ARRAYS
};
EXPORTED struct Given {
    const float *x,
        *y;
    uint4* const* pointers;
    int sizes[2 * ARRAYS];
};
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    work(
        const __grid_constant__ Given p) {
}
""")
    parameters = parameters_of(file, "work")
    offsets = {name: field.offset for name, field in parameters.pointer.item.fields}
    assert offsets == {"x": 0, "y": 8, "pointers": 16, "sizes": 24, "padding": 32}
    assert parameters.enumerators == {"X": 0, "ARRAYS": 1}


@pytest.mark.parametrize(
    ("body", "waits"),
    [
        ("    wait_for_earlier_kernels();  // a remark", True),
        ("#ifdef A\n    work();\n#endif\n    wait_for_earlier_kernels();", True),
        ("    // wait_for_earlier_kernels();", False),
        ("    if (p.waits) wait_for_earlier_kernels();", False),
        ("    if (p.waits) {\n        wait_for_earlier_kernels();\n    }", False),
        ("#ifdef A\n    wait_for_earlier_kernels();\n#endif", False),
    ],
)
def test_only_a_kernel_that_always_waits_may_start_early(write, body, waits):
    kernel = 'extern "C" __global__ void {}(const Parameters p) {{\n{}\n}}\n'
    file = write(kernel.format("own", body) + kernel.format("next", sources._WAIT))
    assert sources.waits_for_earlier_kernels(file, "own") == waits


def test_which_kernels_do_not_start_early():
    """A call that moves into a helper would cost a kernel its early start, in silence."""
    late = {
        kernel
        for file in cuda_files()
        for kernel in sources.kernel_names(file)
        if not sources.waits_for_earlier_kernels(file, kernel)
    }
    convolutions = {"conv_depthwise", "conv_hopper", "conv_tiled"}
    assert late == {"copy", "gather", "move_tiles", "rank", "tile_scales", *convolutions}
