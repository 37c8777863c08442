"""v3 over a KV cache: prefill and decoding in one launch."""
