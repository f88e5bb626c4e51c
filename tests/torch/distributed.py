"""One of the two processes of test_training.py, on CPU tensors in the emulator.

python distributed.py MEETING_FILE RANK
"""

import copy
import sys

import pytest
import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ltbind.testing
import ltbind.torch


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return model


def check_training(rank, wrap):
    """Two ranks with a batch each take the steps that one process takes with both."""
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16))
    ltbind.torch.convert(alone, "fp8-tensor", train=True)
    shared = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), 0.5) for model in (alone, shared)]
    for batches in torch.randn(3, 2, 20, 32):
        for x in batches:
            (alone(x).square().mean() / 2).backward()
        shared(batches[rank]).square().mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for own, expected in zip(shared.parameters(), alone.parameters(), strict=True):
        whole = own.full_tensor() if hasattr(own, "full_tensor") else own
        torch.testing.assert_close(whole.float(), expected.float())


@torch.no_grad()
def check_quantized_weights_under_fsdp(format, bits):
    def network():
        layers = nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16)
        return ltbind.torch.convert(nn.Sequential(*layers), format)

    alone, x = network(), torch.randn(3, 32)
    shared, other = sharded(copy.deepcopy(alone)), sharded(network())
    assert shared[0].weight_values.to_local().nbytes == 48 * 32 * bits // 8 // 2
    assert shared[0].weight.shape == (48, 32) and not shared.state_dict()["0.weight"].numel()
    with pytest.raises(TypeError, match="sharded by FSDP"):
        shared[0].weight.sum()
    with pytest.raises(ValueError, match="Restore before sharding"):
        ltbind.torch.restore(shared)
    other.load_state_dict(shared.state_dict())
    assert torch.equal(shared(x), alone(x)) and torch.equal(other(x), alone(x))


@torch.no_grad()
def check_8_bit_weights_that_fsdp_leaves_whole():
    alone = ltbind.torch.convert(nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 16)))
    shared, x = copy.deepcopy(alone), torch.randn(3, 32)
    values = {own for own in shared.parameters() if not own.is_floating_point()}
    fully_shard(shared, mesh=init_device_mesh("cpu", (2,)), ignored_params=values)
    assert shared[0].bias.to_local().numel() == 24 and torch.equal(shared(x), alone(x))


if __name__ == "__main__":
    meeting, rank = sys.argv[1], int(sys.argv[2])
    distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
    with ltbind.testing.emulate():
        check_training(rank, nn.parallel.DistributedDataParallel)
        check_training(rank, sharded)
        check_8_bit_weights_that_fsdp_leaves_whole()
        if torch.__version__ >= "2.13":  # 2.11 shards no parameter of integers
            check_quantized_weights_under_fsdp("fp8", bits=8)
            check_quantized_weights_under_fsdp("nvfp4", bits=4)
    distributed.destroy_process_group()
