"""The operators that `ltbind` exports."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
