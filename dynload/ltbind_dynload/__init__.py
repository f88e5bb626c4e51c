"""Find a shared library, open it once, and resolve each of its symbols once."""

from ltbind_dynload._once import Once, lock
from ltbind_dynload._search import Found, NotFoundError, Spec, find

__all__ = ["Found", "NotFoundError", "Once", "Spec", "find", "lock"]
