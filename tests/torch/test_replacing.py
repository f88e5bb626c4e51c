"""A save destroys no unquantised weights, and no interruption leaves a mixture."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from ltbind.torch import convert, from_pretrained, plain_state, save_pretrained
from ltbind.torch.checkpoints import replacing
from tests.torch import checkpoints, tiny


def contents(folder):
    """The bytes of each file by its name, and None for a folder."""
    return {file.name: file.read_bytes() if file.is_file() else None for file in folder.iterdir()}


def in_shards(size):
    """A converted model. Small shards stand in for one of more than 5 GB."""
    model = convert(tiny.llama())
    save = model.save_pretrained
    model.save_pretrained = lambda folder, **_: save(folder, max_shard_size=size)
    return model


def is_same(first, second):
    expected = plain_state(second)
    return all(torch.equal(x, expected[key]) for key, x in plain_state(first).items())


def as_pickle(model, folder):
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")


def without_config(model, folder):
    model.save_pretrained(folder)
    (folder / "config.json").unlink()


def beside_8_bits(model, folder):
    save_pretrained(convert(tiny.llama()), folder)
    model.save_pretrained(folder, max_shard_size="200KB")


def with_a_mask(model, folder):
    model.save_pretrained(folder)
    checkpoints.edit_tensors(folder, {"model.mask": torch.ones(4, 4, dtype=torch.int8)})


@pytest.mark.parametrize(
    "write",
    [
        transformers.PreTrainedModel.save_pretrained,
        partial(transformers.PreTrainedModel.save_pretrained, max_shard_size="200KB"),
        partial(transformers.PreTrainedModel.save_pretrained, variant="fp16"),
        as_pickle,
        without_config,
        beside_8_bits,
        with_a_mask,
    ],
)
def test_unquantised_weights_are_never_replaced(tmp_path, write):
    model = tiny.llama()
    write(model, tmp_path)
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match=r"model.* is not part of a quantised checkpoint"):
        save_pretrained(convert(model), tmp_path)
    assert contents(tmp_path) == before


def with_an_unused_tensor(folder):
    save_pretrained(convert(tiny.llama()), folder)
    checkpoints.edit_tensors(folder, {"mtp.fc.weight": torch.ones(8, 8)})


def with_an_unused_shard(folder):
    save_pretrained(convert(tiny.llama()), folder)
    listed = dict.fromkeys(checkpoints.stored(folder), "main.safetensors")
    (folder / "model.safetensors").rename(folder / "main.safetensors")
    save_file({"mtp.fc.weight": torch.ones(8, 8)}, folder / "model_mtp.safetensors")
    index = {"weight_map": listed | {"mtp.fc.weight": "model_mtp.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def with_a_layer_in_16_bits(folder):
    save_pretrained(convert(tiny.llama(), skip="*.0.mlp.up_proj"), folder)


@pytest.mark.parametrize(
    "write", [with_an_unused_tensor, with_an_unused_shard, with_a_layer_in_16_bits]
)
def test_unquantised_tensors_of_an_8_bit_checkpoint_are_not_lost(tmp_path, write):
    write(tmp_path)
    before, model = contents(tmp_path), convert(from_pretrained(tmp_path, "cpu"))
    with pytest.raises(FileExistsError, match=r"unquantised \S*(mtp\.fc|0\.mlp\.up_proj)\.weight,"):
        save_pretrained(model, tmp_path)
    assert contents(tmp_path) == before


def test_a_tensor_that_is_saved_under_another_name_is_not_lost(tmp_path):
    model = convert(tiny.llama())
    save_pretrained(model, tmp_path)
    embedding = model.model.embed_tokens.weight.detach()
    checkpoints.edit_tensors(tmp_path, {"model.embed_tokens.weight": None, "former": embedding})
    save_pretrained(model, tmp_path)
    assert is_same(from_pretrained(tmp_path, "cpu"), model)


@pytest.mark.parametrize("sizes", [("200KB", "200KB"), ("1GB", "200KB"), ("200KB", "1GB")])
def test_a_kill_at_any_moment_leaves_the_old_the_new_or_a_refusal(tmp_path, monkeypatch, sizes):
    """A kill leaves the folder as it is between two changes, so each such state is copied."""
    old, new = map(in_shards, sizes)
    folder, states = tmp_path / "folder", []
    save_pretrained(old, folder)

    def copying(change):
        def changing(*arguments, **options):
            states.append(shutil.copytree(folder, tmp_path / str(len(states))))
            return change(*arguments, **options)

        return changing

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying(os.replace))
        patch.setattr(Path, "unlink", copying(Path.unlink))
        save_pretrained(new, folder)
    outcomes = []
    for state in states:
        try:
            loaded = from_pretrained(state, "cpu")
            if is_same(loaded, old):
                outcomes.append("old")
            else:
                outcomes.append("new" if is_same(loaded, new) else "a mixture")
        except ValueError as error:
            outcomes.append("refused" if "was interrupted" in str(error) else str(error))
            with pytest.raises(OSError, match="not a valid JSON"):
                transformers.LlamaForCausalLM.from_pretrained(state)
        save_pretrained(new, state)
        assert contents(state) == contents(folder)
    assert [*dict.fromkeys(outcomes)] == ["old", "refused", "new"]
    assert not [name for name in contents(folder) if name.startswith(".")]


@pytest.mark.parametrize("stop", range(5))
def test_an_interrupt_lets_the_files_finish_moving(tmp_path, monkeypatch, stop):
    save_pretrained(in_shards("200KB"), tmp_path)
    new, moves, replace = in_shards("200KB"), [], os.replace

    def interrupting(source, target):
        moves.append(target)
        if len(moves) == stop + 1:
            raise KeyboardInterrupt
        replace(source, target)

    monkeypatch.setattr(os, "replace", interrupting)
    with pytest.raises(KeyboardInterrupt):
        save_pretrained(new, tmp_path)
    assert is_same(from_pretrained(tmp_path, "cpu"), new)
    assert not [name for name in contents(tmp_path) if name.startswith(".")]


def test_what_an_older_release_left_hidden_is_removed(tmp_path):
    (tmp_path / ".saving-abc").mkdir()
    (tmp_path / ".gitattributes").touch()
    (tmp_path / ".savings").mkdir()
    save_pretrained(convert(tiny.llama()), tmp_path)
    hidden = {name for name in contents(tmp_path) if name.startswith(".")}
    assert hidden == {".gitattributes", ".savings"}


def test_saves_into_one_folder_take_turns(tmp_path):
    def save(number):
        with replacing.staged(tmp_path, "model") as place:
            for name in ("config.json", "model.safetensors", "generation_config.json"):
                (place / name).write_text(str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save, range(8)))
    assert len(contents(tmp_path)) == 3 and len(set(contents(tmp_path).values())) == 1
