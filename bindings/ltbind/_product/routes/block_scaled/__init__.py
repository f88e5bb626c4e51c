"""MXFP8 and NVFP4 as cuBLASLt's own products, on Blackwell."""
