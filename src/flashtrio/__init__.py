"""FlashAttention v1, v2 and v3, rebuilt from the papers."""

from .api.attention import attention, explain

__all__ = ["attention", "explain"]
__version__ = "0.1.0"
