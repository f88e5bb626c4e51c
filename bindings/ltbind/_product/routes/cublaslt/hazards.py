"""A problem in the terms of the hazards, which the planner shares with the low level."""

from ltbind._binding.library import type_rules
from ltbind._binding.library.hazards import Hazards, ProductTraits
from ltbind._formats.elements import E2M1
from ltbind._product.routes.cublaslt.problem import DenseProblem
from ltbind._runtime.device.context import Device


def hazards_of(problem: DenseProblem, device: Device) -> Hazards:
    """For the calls whose alpha is not 0. The library computes the transpose, so m and n swap."""
    has_c_scale = problem.has_pointer("scale_c")
    traits = ProductTraits(
        m=problem.n,
        n=problem.m,
        k=problem.k,
        batch=problem.batch,
        operand=type_rules.E2M1 if problem.a.dtype is E2M1 else problem.a.dtype.name,
        adds_c=problem.has_c or has_c_scale,
        c_has_own_ld=problem.c.ld != problem.d.ld,
        has_bias=problem.bias is not None,
        has_epilogue=bool(problem.bias or problem.activation) or problem.has_pointer("aux"),
        has_c_scale=has_c_scale,
        has_amax=problem.has_pointer("amax"),
    )
    return Hazards(traits, device)
