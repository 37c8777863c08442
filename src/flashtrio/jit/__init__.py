"""Compile CUDA C++ with NVRTC, cache it, load it and launch it. Knows nothing of attention."""
