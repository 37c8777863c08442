"""FlashAttention (2022) in Triton: keys in the outer loop, queries in the inner."""
