"""ltbind's own CUDA kernels: their sources, parameters, compiler and launch."""
