"""PyTorch models in 8 and 4 bits. It is built on ltbind's public names alone.

The modules within it are private. Pickles name only what stands here, and `Guard`, `Quantizer` and
`check_state` stand here only for them.
"""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from ltbind.torch import _old_pickles as _old_pickles
from ltbind.torch._convert import convert, plain_state, restore
from ltbind.torch._pretrained import from_pretrained, require, save_pretrained
from ltbind.torch._warm_up import warm_up
from ltbind.torch.hosts.guards import Guard
from ltbind.torch.layers.experts import Experts
from ltbind.torch.layers.linear import Linear
from ltbind.torch.layers.loading import check_state
from ltbind.torch.layers.weight import Weight

__all__ = [
    "Experts",
    "Guard",
    "Linear",
    "Weight",
    "check_state",
    "convert",
    "from_pretrained",
    "plain_state",
    "restore",
    "save_pretrained",
    "warm_up",
]
if "transformers" in sys.modules or find_spec("transformers"):
    __all__ += ["Conv1D", "QuantizationConfig", "Quantizer"]

if TYPE_CHECKING:
    from ltbind.torch.hosts.quantizer import QuantizationConfig, Quantizer
    from ltbind.torch.layers.conv1d import Conv1D
else:

    def __getattr__(name: str) -> Any:
        """These subclass transformers' classes, which take seconds to import."""
        if name not in ("Conv1D", "QuantizationConfig", "Quantizer"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        require(name, "transformers")
        if name == "Conv1D":
            from ltbind.torch.layers import conv1d

            return conv1d.Conv1D
        from ltbind.torch.hosts import quantizer

        return getattr(quantizer, name)
