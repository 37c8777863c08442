"""FlashAttention-2 (2023) in Triton: blocks of queries in parallel, normalised once."""
