"""ltbind's own CUDA kernels: their sources, parameters, compiler and launch."""

from ltbind._library import packed

__path__.append(packed.folder_of(__name__))
