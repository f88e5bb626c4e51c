"""What every operator shares: operands, programs, scratch memory, caches and kernels."""
