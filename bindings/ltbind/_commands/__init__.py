"""What `ltbind probe` and `ltbind tune` do."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
