"""How much of the INT8 mode's quantiser runs beside its forward. cuda/int8_quantize.cu explains the late quantiser."""

import math

from torch import Tensor

from ...params import AttentionParams
from .. import arguments
from .config import INT8_TILES, padded_head_dim

# An SM takes as long to quantise a key and its value as to attend to them from this many queries.
COST_IN_QUERIES = 350
EARLY_COST_IN_QUERIES = 700  # The same while all SMs quantise, and so wait for HBM.
MARGIN = 0.75  # The late quantiser should need only this share of the time that it has.
LEAST_ELEMENTS = 2**22  # of K. With fewer, one more launch costs more than it saves.
MOST_SMS = 0.4  # More would wait for HBM, as all do.


def late_share(q: Tensor, k: Tensor, params: AttentionParams) -> tuple[int, int]:
    """How many of the batch's KV heads the late quantiser takes, and on how many SMs.

    The early one takes what the forward starts with. The late one then has to stay ahead of the forward, which the host
    can tell only if it knows how much work each head is.
    """
    if params.varlen is not None or params.window is not None:
        return 0, 0
    (batch, seqlen_q, heads, head_dim), (_, seqlen_k, kv_heads, _) = q.shape, k.shape
    width, group, all_heads = padded_head_dim(head_dim), heads // kv_heads, batch * kv_heads
    sms = arguments.processors(q.get_device())
    block_q = INT8_TILES[width].block_q
    tiles_in_head = group * math.ceil(seqlen_q / block_q)
    heads_at_once = sms / tiles_in_head
    late_heads = all_heads - math.ceil(1.25 * heads_at_once)
    if late_heads * seqlen_k * width < LEAST_ELEMENTS:
        return 0, 0

    # Under the causal mask, a key is seen by this many queries on average, and the forward's last heads run together.
    seen_by, last_heads = float(seqlen_q), heads_at_once
    if params.causal:
        shorter = min(seqlen_q, seqlen_k)
        seen_by, last_heads = shorter * (1 - shorter / (2 * seqlen_k)), 2 * heads_at_once
    cost, time = late_heads * COST_IN_QUERIES, MARGIN * (all_heads - last_heads) * group * seen_by
    share = cost / (cost + max(time, 0))
    if share > MOST_SMS:
        return 0, 0
    # Tools such as profilers run the two kernels one after the other, so the quantiser gets at least 1/16 of the SMs.
    late_sms = math.ceil(sms * max(share, 1 / 16))

    # Work tiles of one length run in waves of one tile on each SM, and the last wave leaves some SMs idle. Late heads
    # that need more than that idle time would add a wave, so the early quantiser takes them if that costs less.
    spare_tiles = -(all_heads * tiles_in_head) % sms
    excess = late_heads - spare_tiles // late_sms * late_sms * block_q // COST_IN_QUERIES
    if not params.causal and 0 < excess * EARLY_COST_IN_QUERIES < block_q * sms:
        late_heads -= excess
    return (late_heads, late_sms) if late_heads else (0, 0)
