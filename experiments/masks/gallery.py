"""These are seven patterns of attention, written as FlexAttention's users write them.

Each takes the sequence's length and returns a mask_mod, which is True where the query `q_idx` sees the key `kv_idx`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from flashtrio.params import MaskMod, ScoreMod

from ..harness.store import SEED

DISTANCES = 128  # The table of relative positions has this many entries for each head.


def causal(seqlen: int, device: str) -> MaskMod:
    """Each token sees itself and those before it."""
    return lambda b, h, q_idx, kv_idx: q_idx >= kv_idx


def documents(seqlen: int, device: str) -> MaskMod:
    """Eight documents of random lengths lie end to end, and each is causal within itself."""
    starts = torch.randperm(seqlen, generator=torch.Generator().manual_seed(SEED))[:7]
    document = (torch.arange(seqlen)[:, None] >= starts).sum(1).to(device, torch.int32)
    return lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])


def prefix_lm(seqlen: int, device: str) -> MaskMod:
    """Every token sees the whole prompt, which is the first fifth. The rest is causal."""
    prompt = seqlen // 5
    return lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) | (kv_idx < prompt)


def window_with_sinks(seqlen: int, device: str) -> MaskMod:
    """Each token sees a window of recent tokens, and the first four, which are called sinks."""
    window = seqlen // 8
    return lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & ((q_idx - kv_idx < window) | (kv_idx < 4))


def neighbourhood(seqlen: int, device: str) -> MaskMod:
    """The tokens are an image's patches, in rows of 64. Each sees the 13 x 13 patches around it."""

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        down, across = q_idx // 64 - kv_idx // 64, q_idx % 64 - kv_idx % 64
        return (down.abs() <= 6) & (across.abs() <= 6)

    return mask_mod


def block_diffusion(seqlen: int, device: str) -> MaskMod:
    """A noisy copy of a text precedes the clean one. A block of 32 tokens sees itself and earlier clean blocks."""
    half = seqlen // 2

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        q_block, kv_block = q_idx % half // 32, kv_idx % half // 32
        same_copy = (q_idx < half) == (kv_idx < half)
        return (same_copy & (q_block == kv_block)) | ((kv_idx >= half) & (q_block > kv_block))

    return mask_mod


def relative_positions(table: Tensor) -> ScoreMod:
    """Under a causal mask, each head adds a trained number for the distance. Far keys share the last one."""
    return lambda score, b, h, q_idx, kv_idx: score + table[h, (q_idx - kv_idx).clamp(0, DISTANCES - 1)]


# These names are stored in the results. TABLE is the one pattern that also has a score_mod.
TABLE = "trained table"
MASKS: dict[str, Callable[[int, str], MaskMod]] = {
    "causal": causal,
    "documents": documents,
    "prefix LM": prefix_lm,
    "window with sinks": window_with_sinks,
    "neighbourhood": neighbourhood,
    "block diffusion": block_diffusion,
    TABLE: causal,
}


def visible_pairs(mask_mod: MaskMod, seqlen: int, device: str) -> Tensor:
    """Spell out a mask_mod that reads neither `b` nor `h`, as booleans of shape (queries, keys)."""
    places = torch.arange(seqlen, dtype=torch.int32, device=device)
    first = places.new_zeros(())
    return mask_mod(first, first, places[:, None], places).expand(seqlen, seqlen)
