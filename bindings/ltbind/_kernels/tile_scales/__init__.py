"""Lays the scales of MXFP8 and NVFP4 out as cuBLASLt reads them."""
