"""The bench on which the candidates for a product are timed."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from ltbind._formats.activations import Activation
from ltbind._formats.elements import U8
from ltbind._product.search import samples
from ltbind._product.search.reference import ExactResult
from ltbind._product.search.samples import SampleStyle
from ltbind._runtime.arrays.views import View
from ltbind._runtime.plan.builder import Builder
from ltbind._runtime.plan.scalars import Scalars
from ltbind._runtime.tuning.bench import Bench


class ProductBench(Bench):
    """Arrays like those of a product, which are named "a", "b", "d", "c", "bias" and so on.

    Those whose names start with "scale" hold ones, and those of plain bytes are left unfilled.
    """

    def __init__(
        self,
        builder: Builder,
        like: Mapping[str, View | None],
        *,
        workspace_size: int = 0,
        activation: Activation | None = None,
        has_float16_sums: bool = False,
    ) -> None:
        given = {name: view for name, view in like.items() if view}
        given["workspace"] = View(U8, (workspace_size,), (1,))
        scalars = Scalars(alpha=1.0, beta=1.0 if "c" in given else 0.0)
        super().__init__(builder, given, rotating=("a", "b"), result="d", scalars=scalars)
        self.workspace = self.views["workspace"]
        self._activation, self._has_float16_sums = activation, has_float16_sums

    def fill_random(self) -> None:
        self._fill(SampleStyle.RANDOM)

    def fill_exact(self) -> None:
        self._fill(SampleStyle.EXACT)

    def holds_exact_result(self) -> bool:
        return self._exact_result.agrees(self.address("d"), self.stream)

    def derive_operands(self) -> None:
        """Called after each filling, for a subclass whose "a" or "b" is made from other arrays."""

    @cached_property
    def _exact_result(self) -> ExactResult:
        return ExactResult(self.views, self._activation, has_float16_sums=self._has_float16_sums)

    def _fill(self, style: SampleStyle) -> None:
        for name in self.views:
            period = self._period(name, style)
            if period is not None:
                self.write_repeated(name, period)
        self.derive_operands()
        self.update_copies()

    def _period(self, name: str, style: SampleStyle) -> NDArray[Any] | None:
        """The bits that are repeated over this array, if it is filled."""
        dtype = self.views[name].dtype
        if dtype is U8 or name == "d":
            return None
        return samples.period(name, dtype, SampleStyle.ONES if name.startswith("scale") else style)
