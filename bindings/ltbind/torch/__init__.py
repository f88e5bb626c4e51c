"""PyTorch models in 8 bits. It is built on ltbind's public names alone."""

from ltbind.torch._convert import convert, restore
from ltbind.torch._linear import Linear
from ltbind.torch._pretrained import from_pretrained, save_pretrained

__all__ = ["Linear", "convert", "from_pretrained", "restore", "save_pretrained"]
