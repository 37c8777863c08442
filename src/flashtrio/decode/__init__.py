"""Attention of few queries over many keys, which may lie in a paged cache."""
