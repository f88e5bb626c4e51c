"""`ltbind.dequantize`, which gives a converted layer's weight to its backward pass."""

import pytest
import torch

import ltbind

BLOCKS = {"tensor": (1 << 30, 1 << 30), "vector": (1, 1 << 30), "1x128": (1, 128)}
BLOCKS["128x128"] = (128, 128)


@pytest.mark.parametrize("mode", BLOCKS)
@pytest.mark.parametrize("element", [torch.float8_e4m3fn, torch.int8])
@pytest.mark.parametrize("shape", [(131, 272), (2, 5, 135), (0, 16)])
def test_each_value_is_multiplied_by_its_scale(device, mode, element, shape):
    values, scale = ltbind.quantize(torch.randn(shape, device=device), element, mode=mode)
    height, width = BLOCKS[mode]
    down = torch.arange(shape[-2], device=device) // height
    across = torch.arange(shape[-1], device=device) // width
    spread = scale[..., down[:, None], across] if "x" in mode else scale[..., None]
    expected = (values.float() * spread).bfloat16()
    for given in (values, values.mT.contiguous().mT):
        assert torch.equal(ltbind.dequantize(given, scale, mode=mode), expected)


def test_bad_arguments_are_named(device):
    x = torch.ones(4, 16, device=device)
    values, scale = ltbind.quantize(x, "e4m3", mode="vector")
    with pytest.raises(TypeError, match="dequantised to"):
        ltbind.dequantize(values, scale, mode="vector", dtype="float64")
    with pytest.raises(TypeError, match="values has dtype float32"):
        ltbind.dequantize(x, scale, mode="vector")
    with pytest.raises(ValueError, match="needs one element"):
        ltbind.dequantize(values, scale)
    with pytest.raises(TypeError, match="linear quantises no weight"):
        ltbind.linear(x, x, weight_dtype="e4m3")
