"""From a call's arrays to a cached program, for every operator."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
