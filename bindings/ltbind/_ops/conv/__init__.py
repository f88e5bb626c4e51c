"""Convolution as an implicit product: the im2col matrix is never stored."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
