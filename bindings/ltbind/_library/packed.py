"""The wheel has some private files in one archive, to be small. A checkout has no such archive."""

import os


def folder_of(package: str) -> str:
    """For the `__path__` of a package of ltbind's."""
    root = os.path.dirname(os.path.dirname(__file__))
    return os.path.join(root, "_packed.zip", *package.split(".")[1:])
