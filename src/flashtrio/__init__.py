"""FlashAttention v1, v2 and v3, rebuilt from the papers."""

from . import compat as compat
from . import reference as reference
from .api.attention import attention, attention_varlen, attention_with_kvcache, explain
from .api.fp8 import attention_fp8, quantize_fp8
from .api.merge import merge_attention
from .ring.attention import ring_attention
from .ring.shards import ring_shard, ring_unshard
from .sparse import BlockMask

__all__ = [
    "BlockMask",
    "attention",
    "attention_fp8",
    "attention_varlen",
    "attention_with_kvcache",
    "explain",
    "merge_attention",
    "quantize_fp8",
    "ring_attention",
    "ring_shard",
    "ring_unshard",
]
__version__ = "0.1.0"
