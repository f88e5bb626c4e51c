"""PyTorch models in 8 bits. It is built on ltbind's public names alone."""

from ltbind.torch._convert import convert, restore
from ltbind.torch._linear import Linear

__all__ = ["Linear", "convert", "restore"]
