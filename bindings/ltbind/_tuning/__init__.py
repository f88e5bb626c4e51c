"""The search for the fastest algorithm, and the store of its winners."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
