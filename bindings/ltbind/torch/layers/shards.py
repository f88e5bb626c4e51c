"""A weight that tensor parallelism has split between ranks, and its scales with it."""

from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ltbind.torch._formats import LayerFormat, Quantized


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if is_sharded(tensor) else tensor


class Split(NamedTuple):
    """What one dimension of the mesh does to a weight."""

    axis: int | None  # None: each rank has the whole
    runs: int  # the axis packs so many matrices, as a gate and its `up`, and each is split


WHOLE = Split(axis=None, runs=1)


def _split_of(placement: Any, ndim: int) -> Split:
    if not hasattr(placement, "dim"):
        return WHOLE
    return Split(axis=placement.dim % ndim, runs=getattr(placement, "split_factor", 1))


def _placement_of(split: Split) -> Any:
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor.placement_types import _StridedShard

    if split.axis is None:
        return Replicate()
    if split.runs > 1:
        return _StridedShard(split.axis, split_factor=split.runs)
    return Shard(split.axis)


class Shards(NamedTuple):
    """How the ranks hold a weight `[..., out, in]`. Without a mesh, this one holds it all."""

    shape: tuple[int, ...]
    mesh: Any = None
    splits: tuple[Split, ...] = ()

    @classmethod
    def of(cls, weight: Tensor) -> "Shards":
        if not is_sharded(weight):
            return cls(tuple(weight.shape))
        splits = tuple(_split_of(placement, weight.ndim) for placement in weight.placements)
        return cls(tuple(weight.shape), weight.device_mesh, splits)

    @property
    def _matrix_axes(self) -> tuple[int, int]:
        return len(self.shape) - 2, len(self.shape) - 1

    def transposed(self) -> "Shards":
        *stack, n, k = self.shape
        rows, columns = self._matrix_axes
        swapped: dict[int | None, int] = {rows: columns, columns: rows}
        splits = [split._replace(axis=swapped.get(split.axis, split.axis)) for split in self.splits]
        return Shards((*stack, k, n), self.mesh, tuple(splits))

    def of_field(self, layer_format: LayerFormat, field: str) -> "Shards":
        """How they hold one of the tensors in `Quantized`."""
        rows, columns = self._matrix_axes
        if field == "values":
            return self._replace(shape=layer_format.values_shape(self.shape))
        if field == "global_scale":
            shape = layer_format.global_scale_shape(self.shape)
            return self._spanning(shape, (columns,) if len(shape) > 1 else (rows, columns))
        spanned_by_mode = {"tensor": (rows, columns), "vector": (columns,)}
        spanned = spanned_by_mode.get(layer_format.weight_mode, ())
        return self._spanning(layer_format.scale_shape(self.shape), spanned)

    def _spanning(self, shape: tuple[int, ...], axes: tuple[int, ...]) -> "Shards":
        """A scale that spans a split axis is whole on every rank."""
        splits = [WHOLE if split.axis in axes else split for split in self.splits]
        return Shards(shape, self.mesh, tuple(splits))

    def check(self, name: str, layer_format: LayerFormat) -> None:
        """Every rank gives the same answer, so that none waits for another that has raised."""
        if not layer_format.has_blocks:
            return
        rows, columns = self._matrix_axes
        if self.shape[columns] % layer_format.per_byte:
            raise ValueError(
                f"{name} has {self.shape[columns]} inputs, and format {layer_format.name!r} needs "
                "an even number, since two share a byte. Skip the layer, or give it 8 bits."
            )
        height, width = layer_format.block(self.shape)
        for axis, side, what in ((rows, height, "outputs"), (columns, width, "inputs")):
            pieces = prod(
                self.mesh.size(dimension) * split.runs
                for dimension, split in enumerate(self.splits)
                if split.axis == axis and self.mesh.size(dimension) > 1
            )
            if pieces > 1 and side > 1 and self.shape[axis] % (pieces * side):
                raise ValueError(
                    f"splitting the {self.shape[axis]} {what} of {name} in {pieces} would cut the "
                    f"{height}x{width} blocks of format {layer_format.name!r}. Use fewer ranks, "
                    "a format without blocks, or a plan that leaves this layer whole."
                )

    def own_part(self, whole: Tensor) -> Tensor:
        """This rank's part."""
        for dimension, split in enumerate(self.splits):
            if split.axis is None:
                continue
            ranks, rank = self.mesh.size(dimension), self.mesh.get_local_rank(dimension)
            pieces = []
            for run in whole.chunk(split.runs, split.axis):
                size = run.shape[split.axis]
                step = -(-size // ranks)
                start = min(rank * step, size)
                pieces.append(run.narrow(split.axis, start, min(step, size - start)))
            whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, split.axis)
        return whole

    def own_indices(self, axis: int) -> Tensor:
        """Where this rank's part lies along one axis."""
        splits = [Split(0, split.runs) if split.axis == axis else WHOLE for split in self.splits]
        return self._replace(splits=tuple(splits)).own_part(torch.arange(self.shape[axis]))

    def gathered(self, own: Tensor) -> Tensor:
        """The whole. Every rank must call it. torch 2.10 cannot gather a packed axis itself."""
        indices = [self.own_indices(axis).to(own.device) for axis in range(own.ndim)]
        whole = own.new_zeros(self.shape)
        whole[torch.meshgrid(*indices, indexing="ij")] = own
        for dimension, split in enumerate(self.splits):
            if split.axis is not None:
                torch.distributed.all_reduce(whole, group=self.mesh.get_group(dimension))
        return whole

    def of_one_matrix(self) -> "Shards":
        """For a stack: how each expert is split."""
        within = [
            WHOLE if split.axis is None or split.axis == 0 else Split(split.axis - 1, split.runs)
            for split in self.splits
        ]
        return Shards(self.shape[1:], self.mesh, tuple(within))

    def joined(self, own: Tensor) -> Tensor:
        """The DTensor whose part on this rank is `own`."""
        if self.mesh is None:
            return own
        from torch.distributed.tensor import DTensor

        stride = torch.empty(self.shape, device="meta").stride()
        placements = [_placement_of(split) for split in self.splits]
        return DTensor.from_local(
            own, self.mesh, placements, shape=torch.Size(self.shape), stride=stride
        )

    def quantized(self, layer_format: LayerFormat, own: Tensor) -> Quantized:
        """This rank's part of what quantising the whole weight gives. Every rank must call it."""
        if layer_format.has_global_scale:
            largest = layer_format.largest_finite(own)
            measured = self._spanning(largest.shape, self._matrix_axes)
        elif layer_format.has_blocks:  # none is shared
            return layer_format.quantized(own)
        else:
            largest, measured = layer_format.largest(own), self.of_field(layer_format, "scale")
        for dimension, of_scale in enumerate(measured.splits):
            if of_scale != self.splits[dimension] and not own.is_meta:
                # A maximum may drop a NaN.
                largest = largest.nan_to_num(nan=torch.inf, posinf=torch.inf)
                maximum = torch.distributed.ReduceOp.MAX
                torch.distributed.all_reduce(largest, maximum, self.mesh.get_group(dimension))
        return layer_format.quantized(own, largest)
