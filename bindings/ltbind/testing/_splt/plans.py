"""cuSPARSELt's plans."""

from dataclasses import dataclass, replace
from functools import partial

from ltbind.testing._gpu import Gpu, NotEmulated
from ltbind.testing._memory import MemoryFault
from ltbind.testing._numbers import F32
from ltbind.testing._splt.descriptors import FIRST_FRAGILE, Matmul, Selection
from ltbind.testing._splt.library import Handle, Struct, destroy, find, give, place


@dataclass
class Plan(Struct):
    """Like the real one, it points to its descriptors, which must stay alive and in place."""

    kind = "sparse_plan"
    desc_address: int
    selection_address: int
    biased: bool  # a bias may move after planning, but one that comes later is ignored
    has_compressed: bool = False

    def desc(self, gpu: Gpu) -> Matmul:
        desc = find(gpu, Matmul, self.desc_address)
        return replace(desc, bias=desc.bias if self.biased else 0)

    def selection(self, gpu: Gpu) -> Selection:
        return find(gpu, Selection, self.selection_address)

    def check_config(self, gpu: Gpu, config: int) -> None:
        if config >= FIRST_FRAGILE and not self.has_compressed and gpu.setting.cusparselt < (0, 10):
            raise MemoryFault(
                f"configuration {config} ends a GPU's context with an illegal instruction, "
                "unless the operand was compressed through this plan"
            )

    def workspace(self, gpu: Gpu) -> int:
        """Never 0, and it changes with the configuration, so also in a search."""
        d = self.desc(gpu).operands(gpu)[3]
        return 832 + 4 * d.rows * self.selection(gpu).config


def cusparseLtMatmulPlanInit(gpu: Gpu, handle: int, out: int, desc: int, selection: int) -> None:
    find(gpu, Handle, handle)
    plan = Plan(desc, selection, bool(find(gpu, Matmul, desc).bias))
    plan.selection(gpu)
    if plan.desc(gpu).operands(gpu)[0].dtype == F32:
        raise NotEmulated(
            "with float32 this call hangs on an H100 before cuSPARSELt 0.10. Use a narrower type."
        )
    place(gpu, out, plan)


cusparseLtMatmulPlanDestroy = partial(destroy, Plan)


def cusparseLtMatmulGetWorkspace(gpu: Gpu, handle: int, plan: int, out: int) -> None:
    find(gpu, Handle, handle)
    give(out, "N", find(gpu, Plan, plan).workspace(gpu))
