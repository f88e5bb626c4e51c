"""What a save would remove from a folder. It refuses where unquantised weights are among it."""

import re
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch

from ltbind.torch.checkpoints import files, stored

_OTHER_WEIGHTS = ("*.safetensors", "*model*.bin", "*.pth", "*.gguf", "*.h5", "*.msgpack")
_OF_QUANTIZING = re.compile(r"[._](scale|scale_inv|scale_2|zero_point|qscale_weight|qscale_act)$")


def old_files(folder: Path, stem: str) -> list[Path]:
    """The index first, so that what a kill leaves of the shards is listed nowhere."""
    index, whole = folder / f"{stem}.safetensors.index.json", folder / f"{stem}.safetensors"
    listed = _listed(index)
    numbered = sorted(folder.glob(f"{stem}-*-of-*.safetensors"))
    unlisted = [shard for shard in numbered if shard not in listed]
    old = [index, whole, *listed, *unlisted, folder / files.MODELOPT_CONFIG]
    _check_is_quantized([whole])
    _check_is_quantized(listed)
    if not _was_interrupted(folder):  # after that, these are remnants of a quantised checkpoint
        for shards in _by_count(unlisted):
            _check_is_quantized(shards)
        if not _whole_shards(old):
            _check_config_is_unused(folder, old)
    return old


def check_nothing_is_lost(folder: Path, old: list[Path], new: list[Path]) -> None:
    """Each unquantised tensor of the old checkpoint needs a successor in the new one.

    That is an unquantised tensor of the same name, or an equal one of another.
    """
    if _was_interrupted(folder):
        return
    with ExitStack() as stack:
        before, after = _tensors(old, stack), _tensors(new, stack)
        lost = [
            key
            for key, tensor in before.items()
            if _is_unquantized(key, before)
            and not _is_unquantized(key, after)
            and not any(_are_equal(tensor, other) for other in after.values())
        ]
    if lost:
        raise FileExistsError(
            f"the checkpoint in {folder} has the unquantised {files.some_of(lost)}, and saving "
            "would lose that for good. Save into another folder, or delete the checkpoint first."
        )


def _listed(index: Path) -> list[Path]:
    with suppress(FileNotFoundError, ValueError):
        return [index.with_name(name) for name in files.listed_shards(index)]
    return []


def _by_count(shards: list[Path]) -> list[list[Path]]:
    """Those that end alike, as in "-of-00004.safetensors", are one checkpoint."""
    checkpoints = defaultdict(list)
    for shard in shards:
        _, _, ending = shard.name.partition("-of-")
        checkpoints[ending].append(shard)
    return [*checkpoints.values()]


def _was_interrupted(folder: Path) -> bool:
    config = folder / files.CONFIG
    return config.is_file() and config.read_bytes() == files.INTERRUPTED


def _whole_shards(paths: list[Path]) -> list[Path]:
    """The safetensors files among them that exist, and are not damaged."""
    whole = []
    for path in paths:
        if path.suffix == ".safetensors" and path.exists():
            path.open("rb").close()  # safetensors would call a forbidden file missing
            with suppress(ValueError), ExitStack() as stack:
                files.open_shard(path, stack)
                whole.append(path)
    return whole


def _tensors(paths: list[Path], stack: ExitStack) -> dict[str, Any]:
    shards = [files.open_shard(path, stack) for path in _whole_shards(paths)]
    return {key: tensor for shard in shards for key, tensor in shard.items()}


def _check_is_quantized(shards: list[Path]) -> None:
    with ExitStack() as stack:
        tensors = _tensors(shards, stack)
        if tensors and not stored.scaled_weights(tensors):
            raise _refusal(_whole_shards(shards)[0])


def _check_config_is_unused(folder: Path, old: list[Path]) -> None:
    """Weights under other names would stay, and lose their config."""
    if not (folder / files.CONFIG).exists():
        return
    for pattern in _OTHER_WEIGHTS:
        if others := sorted(set(folder.glob(pattern)).difference(old)):
            raise _refusal(others[0])


def _refusal(weights: Path) -> FileExistsError:
    return FileExistsError(
        f"{weights} is not part of a quantised checkpoint, and saving would replace its model for "
        "good. Save into another folder, or delete it first."
    )


def _is_unquantized(key: str, tensors: dict[str, Any]) -> bool:
    if key not in tensors or _OF_QUANTIZING.search(key):
        return False
    return tensors[key].get_dtype() in ("BF16", "F16", "F32", "F64")


def _are_equal(first: Any, second: Any) -> bool:
    if (first.get_dtype(), first.get_shape()) != (second.get_dtype(), second.get_shape()):
        return False
    return bool(torch.equal(first[...], second[...]))
