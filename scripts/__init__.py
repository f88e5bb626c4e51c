"""Checks that need a GPU. Run each from the repository's root, as `python -m scripts.NAME`."""
