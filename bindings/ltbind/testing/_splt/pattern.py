"""The 2:4 pattern along the last axis, and the emulator's own compressed form of it."""

import itertools
from functools import cache

import numpy as np

from ltbind.testing._memory import Array


def _groups(array: Array) -> Array:
    return array.reshape(*array.shape[:-1], -1, 4)


def holds(values: Array) -> bool:
    return bool((np.count_nonzero(_groups(values), axis=-1) <= 2).all())


def _largest_two(values: Array) -> Array:
    return np.argsort(-np.abs(_groups(values).astype(np.float32)), kind="stable")[..., :2]


def strip_mask(values: Array) -> Array:
    """Keeps the two largest of each four."""
    mask = np.zeros(_groups(values).shape, bool)
    np.put_along_axis(mask, _largest_two(values), True, -1)
    return mask.reshape(values.shape)


@cache
def _tile_patterns() -> Array:
    rows = [row for row in itertools.product((1, 0), repeat=4) if sum(row) == 2]
    tiles = np.array(list(itertools.product(rows, repeat=4)))
    return np.asarray(tiles[(tiles.sum(1) == 2).all(1)].reshape(-1, 16), np.float32)


def tile_mask(values: Array) -> Array:
    """Keeps the heaviest eight of each 4x4 tile that leave two in each row and column."""
    batch, rows, _ = values.shape
    tiles = np.abs(values.astype(np.float32)).reshape(batch, rows // 4, 4, -1, 4).swapaxes(2, 3)
    best = (tiles.reshape(-1, 16) @ _tile_patterns().T).argmax(1)
    return (
        np.asarray(_tile_patterns()[best] > 0)
        .reshape(tiles.shape)
        .swapaxes(2, 3)
        .reshape(values.shape)
    )


def packed_size(count: int, itemsize: int) -> int:
    return count // 2 * itemsize + count // 8


def pack(stored: Array, values: Array) -> Array:
    """One matrix as bytes: the two kept elements of each four, then their 2-bit places."""
    places = _largest_two(values)
    kept = np.ascontiguousarray(np.take_along_axis(_groups(stored), places, -1))
    codes = places.reshape(-1, 4) @ np.array([1, 4, 16, 64])
    return np.concatenate([kept.reshape(-1).view(np.uint8), codes.astype(np.uint8)])


def unpack(data: Array, dtype: np.dtype[np.generic], shape: tuple[int, int]) -> Array:
    count = shape[0] * shape[1]
    kept, codes = np.split(data, [count // 2 * dtype.itemsize])
    places = codes[:, None] >> np.array([0, 2, 4, 6], np.uint8) & 3
    groups = np.zeros((count // 4, 4), dtype)
    np.put_along_axis(groups, places.reshape(-1, 2), kept.view(dtype).reshape(-1, 2), -1)
    return groups.reshape(shape)
