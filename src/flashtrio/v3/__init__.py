"""FlashAttention-3 (2024) in CUDA for Hopper: producer and consumer warps."""
