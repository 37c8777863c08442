"""The inline PTX of all CUDA kernels."""
