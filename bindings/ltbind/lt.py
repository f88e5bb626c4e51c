"""cuBLASLt: every function of cublasLt.h, in snake case and checked.

Outputs are returned, a bad status raises, and device pointers and streams are ints. `library`
says what is loaded; `raw` and `ffi` have the C names and types. See docs/low-level.md.
"""

from ltbind._generated.cublaslt_api import *  # noqa: F403
from ltbind._generated.cublaslt_api import __all__ as __all__
