"""Other libraries' interfaces, on top of flashtrio's own."""

from ._flex import flex_attention
from ._install import Installation, install
from ._sdpa import scaled_dot_product_attention

__all__ = ["Installation", "flex_attention", "install", "scaled_dot_product_attention"]
