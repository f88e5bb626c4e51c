"""One of two ranks of a tensor-parallel model, over gloo. They may share one GPU.

python parallel.py FOLDER RANK DEVICE [WORD ...]    the checks whose names contain a word
"""

import datetime
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import distributed
from transformers.distributed import DistributedConfig

import ltbind.testing
from ltbind.torch import (
    QuantizationConfig,
    convert,
    from_pretrained,
    plain_state,
    restore,
    save_pretrained,
)

FOLDER, RANK, DEVICE, *WORDS = sys.argv[1:]
FOLDER, RANK = Path(FOLDER), int(RANK)
SIZES = {"vocab_size": 96, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4, "head_dim": 64}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "phi3": {"pad_token_id": 0, "eos_token_id": 0},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 4},  # so that no routing is close
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 4},
}
IDS = torch.arange(3, 15, device=DEVICE)[None]
# Later releases of transformers share whole experts out, and no longer split each.
HAS_EP_SIZE = hasattr(DistributedConfig, "ep_size")


def on_one_rank(write):
    if RANK == 0:
        write()
    distributed.barrier()


def plain(kind, **changes):
    """The folder of a 16-bit model, whose rows and columns differ in size."""

    def write():
        config = transformers.AutoConfig.for_model(kind, **SIZES | ARCHITECTURES[kind] | changes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.data.normal_(std=0.05)
            elif parameter.ndim > 1:
                parameter.data *= torch.linspace(0.3, 2, parameter.shape[-1])
                parameter.data *= torch.linspace(0.3, 2, parameter.shape[-2])[:, None]
        model.save_pretrained(folder)

    folder = FOLDER / f"{kind}{changes}"
    on_one_rank(write)
    return folder


def shared(*, experts=False):
    """The options that spread a model over both ranks."""
    if experts and HAS_EP_SIZE:
        return {"distributed_config": DistributedConfig(tp_size=2, ep_size=2)}
    return {"distributed_config": DistributedConfig(tp_size=2)}


def load(folder, format=None, **options):
    if format:
        options["quantization_config"] = QuantizationConfig(format)
    if "distributed_config" not in options:
        options["device_map"] = DEVICE
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def hidden(model):
    with torch.no_grad():
        return model.model(IDS)[0]


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


def assert_is_a_share(model, whole, format):
    """Each stored tensor is this rank's part of the whole model's, and the result is the same."""
    expected, sharded = plain_state(whole), 0
    for key, tensor in plain_state(model).items():
        if key.endswith(("_values", "_scale")):
            own = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            assert torch.equal(own, share_of(expected[key], tensor)), key
            if key.endswith("_values") and own.numel() * 2 == expected[key].numel():
                sharded += 1
    assert sharded >= 4
    # A rank measures its own part of a row of inputs, so only the other formats round alike.
    limit = 0.02 if format.endswith("weight") else 0.08
    assert error(hidden(model), hidden(whole)) < limit, format


def share_of(whole, like):
    for place in getattr(like, "placements", ()):
        if hasattr(place, "dim"):
            runs = whole.chunk(getattr(place, "split_factor", 1), place.dim)
            whole = torch.cat([run.chunk(2, place.dim)[RANK] for run in runs], place.dim)
    return whole


def assert_each_way_in(kind, formats, *, experts=False):
    """Quantising while loading, `convert`, and an 8-bit checkpoint each give a rank its share."""
    folder = plain(kind)
    for format in formats:
        whole, saved = load(folder, format), FOLDER / f"{kind}-{format}"
        assert_is_a_share(load(folder, format, **shared(experts=experts)), whole, format)
        assert_is_a_share(convert(load(folder, **shared()), format), whole, format)
        if kind != "gpt_oss":  # whose experts compressed-tensors cannot hold
            on_one_rank(lambda whole=whole, saved=saved: save_pretrained(whole, saved))
            options = shared(experts=experts)
            if format in ("mxfp8", "nvfp4"):  # or the card would choose
                options["quantization_config"] = QuantizationConfig(format)
            assert_is_a_share(from_pretrained(saved, **options), whole, format)


def check_a_dense_model():
    assert_each_way_in("llama", ["fp8", "fp8-tensor", "fp8-block", "int8-weight"])


def check_a_mixture():
    assert_each_way_in("mixtral", ["fp8", "fp8-tensor", "fp8-block-weight"], experts=True)


def check_microscaled_models():
    assert_each_way_in("llama", ["mxfp8", "mxfp4-weight", "nvfp4-weight"])
    assert_each_way_in("mixtral", ["nvfp4-weight"], experts=True)


def check_microscaled_blocks_are_not_cut():
    for format, width, block in (("mxfp4-weight", 96, "1x32"), ("nvfp4-weight", 34, "1x16")):
        folder, saved = plain("llama", intermediate_size=width), FOLDER / f"cut-{format}"
        whole = load(folder, format)
        on_one_rank(lambda whole=whole, saved=saved: save_pretrained(whole, saved))
        message = rf"{width} inputs of model\.layers\.0\.mlp\.down_proj\.weight in 2 .* {block}"
        with pytest.raises(ValueError, match=message):
            convert(load(folder, **shared()), format)
        with pytest.raises(ValueError, match=message):
            load(folder, format, **shared())
        with pytest.raises(ValueError, match=message):
            from_pretrained(saved, **shared())


def check_microscaled_models_are_gathered_and_restored():
    for kind in ("llama", "mixtral"):
        folder, saved = plain(kind), FOLDER / f"{kind}-4-bits"
        model = load(folder, "nvfp4-weight", **shared(experts=kind == "mixtral"))
        whole = load(folder, "nvfp4-weight")
        model.load_state_dict({key: x.clone() for key, x in model.state_dict().items()})
        save_pretrained(model, saved)
        states = (plain_state(x) for x in (from_pretrained(saved, DEVICE), whole))
        torch.testing.assert_close(*states, rtol=0, atol=0)
        if kind == "llama":
            assert error(hidden(restore(model)), hidden(restore(whole))) < 0.02


def check_transposed_experts():
    folder = plain("gpt_oss")
    options = shared(experts=True)
    if not HAS_EP_SIZE:
        options["distributed_config"].enable_expert_parallel = True
    model, whole = load(folder, "int8-weight", **options), load(folder, "int8-weight")
    ours, theirs = (x.model.layers[0].mlp.experts.down_proj_values for x in (model, whole))
    assert torch.equal(ours.to_local(), theirs.chunk(2)[RANK])
    assert error(hidden(model), hidden(whole)) < 0.02


def check_a_cut_block_is_refused():
    folder, saved = plain("llama", intermediate_size=384), FOLDER / "blocks"
    on_one_rank(lambda: save_pretrained(load(folder, "fp8-block"), saved))
    model, message = load(folder, **shared()), r"384 \w+ of model\.layers\.0\.mlp\.\w+\.weight in 2"
    with pytest.raises(ValueError, match=message):
        convert(model, "fp8-block")
    assert "format=" not in repr(model)
    with pytest.raises(ValueError, match=message):
        load(folder, "fp8-block", **shared())
    with pytest.raises(ValueError, match=message):
        from_pretrained(saved, **shared())
    with pytest.raises(ValueError, match="FSDP"):
        load(folder, "fp8", distributed_config=DistributedConfig(fsdp_size=2))


def check_reading_and_restoring():
    folder = plain("llama")
    model, whole = load(folder, "fp8", **shared()), load(folder, "fp8")
    ours, theirs = (x.model.layers[0].mlp.down_proj for x in (model, whole))
    assert torch.equal(ours.weight.to_local(), theirs.weight.chunk(2, 1)[RANK])
    assert ours.weight.shape == theirs.weight.shape
    with pytest.raises(TypeError, match="read-only"):
        ours.weight.zero_()
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    ours.weight_values.to_local().zero_()
    model.load_state_dict(state)
    assert error(hidden(restore(model)), hidden(restore(whole))) < 0.02
    assert "format=" not in repr(model)


def check_gradients():
    folder, gradients = plain("llama"), []
    for model in (load(folder, "int8-weight", **shared()), load(folder, "int8-weight")):
        x = torch.linspace(-1, 1, 3 * 256, device=DEVICE).sin().view(1, 3, 256).bfloat16()
        y = model.model(inputs_embeds=x.requires_grad_())[0]
        gradients.append(torch.autograd.grad(y[..., :7].sum(), x)[0])
    assert error(*gradients) < 0.03


def check_gathering_logits():
    folder = plain("phi3")  # it gathers after each layer
    model, whole = load(folder, "fp8-weight", **shared()), load(folder, "fp8-weight")
    with torch.no_grad():
        assert error(model(IDS).logits, whole(IDS).logits) < 0.02
    assert model.generate(IDS, min_new_tokens=2, max_new_tokens=2).shape == (1, 14)


def check_gathering_to_save():
    for kind, save in [
        ("llama", save_pretrained),
        ("mixtral", lambda x, to: x.save_pretrained(to)),
    ]:
        folder, saved = plain(kind), FOLDER / f"{kind}-gathered"
        model = load(folder, "fp8", **shared(experts=kind == "mixtral"))
        save(model, saved)
        states = (plain_state(x) for x in (from_pretrained(saved, DEVICE), load(folder, "fp8")))
        torch.testing.assert_close(*states, rtol=0, atol=0)
    with pytest.raises(FileExistsError):
        save_pretrained(model, folder)
    with pytest.raises(OSError, match=r"config\.json"):  # which only the first rank comes upon
        save_pretrained(model, folder / "config.json" / "within")
    state, _ = model.hf_quantizer.get_state_dict_and_metadata(model)
    assert any(x.itemsize == 1 for x in state.values()) == (RANK == 0)
    assert_the_host_s_save_is_refused()


def assert_the_host_s_save_is_refused():
    def contents(pattern):
        distributed.barrier()
        found = {file.name: file.read_bytes() for file in folder.glob(pattern)}
        distributed.barrier()
        return found

    folder = plain("llama")
    for part, kept in (("", "*"), ("model.layers", "*.safetensors")):
        model, before = load(folder, **shared()), contents(kept)
        convert(model.get_submodule(part))
        with pytest.raises(TypeError, match=r"ltbind\.torch\.save_pretrained"):
            model.save_pretrained(folder)
        assert contents(kept) == before


def check_gathering_with_lora():
    folder, results = plain("llama"), []
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    on_one_rank(lambda: peft.get_peft_model(load(folder), config).save_pretrained(FOLDER / "lora"))
    for model in (load(folder, "fp8-weight", **shared()), load(folder, "fp8-weight")):
        results.append(hidden(peft.PeftModel.from_pretrained(model, FOLDER / "lora").model))
    assert error(*results) < 0.02


def gather_on_the_cpu(own, size, group):
    """DTensor's way to gather crashes in gloo on a GPU. Its groups here all have both ranks."""
    parts = [torch.empty(own.shape, dtype=own.dtype) for _ in range(size)]
    distributed.all_gather(parts, own.cpu().contiguous())
    return torch.cat(parts).to(own.device)


if __name__ == "__main__":
    # transformers takes a rank's GPU from LOCAL_RANK.
    os.environ.update(RANK=str(RANK), LOCAL_RANK="0", WORLD_SIZE="2")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    transformers.logging.disable_progress_bar()
    backend = "cpu:gloo,cuda:gloo"  # with plain "gloo", a mesh would take NCCL for the GPU
    library = torch.library.Library("_c10d_functional", "IMPL")
    library.impl("all_gather_into_tensor", gather_on_the_cpu, DEVICE.upper())
    limit = datetime.timedelta(seconds=100)
    distributed.init_process_group(
        backend, f"file://{FOLDER}/meeting", timeout=limit, world_size=2, rank=RANK
    )
    torch.manual_seed(0)
    with ltbind.testing.emulate() if DEVICE == "cpu" else nullcontext():
        for name, check in [*globals().items()]:
            is_chosen = not WORDS or any(word in name for word in WORDS)
            if name.startswith("check_") and is_chosen:
                check()
                print(f"rank {RANK} passed {name}", flush=True)
    distributed.destroy_process_group()
