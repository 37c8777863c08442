"""Decoding: attention of a few queries over many keys, which may lie in a paged KV cache. Start at forward.py."""
