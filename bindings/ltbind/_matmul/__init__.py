"""The product: its public faces, and what dense and sparse share."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
