"""Other libraries' interfaces, on top of flashtrio's own."""

from ._sdpa import scaled_dot_product_attention

__all__ = ["scaled_dot_product_attention"]
