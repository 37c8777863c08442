"""torch's flex_attention: its layout, its BlockMask and its auxiliary results."""

import weakref
from operator import is_not
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .._torch import is_eager, version_of
from ..api.attention import attention
from ..api.checks import broadcasts, check_device, check_flag, check_tensor
from ..params import MaskMod, ScoreMod
from ..sparse import BlockMask, takes_block_size

if TYPE_CHECKING:  # Importing it takes seconds.
    from torch.nn.attention import flex_attention as flex


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: "flex.BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: dict[str, Any] | None = None,
    *,
    return_aux: "flex.AuxRequest | None" = None,
) -> Any:
    """In place of torch.nn.attention.flex_attention.flex_attention. It needs no torch.compile.

    Args:
        query: (batch, heads, seqlen_q, head_dim).
        key, value: (batch or 1, heads, seqlen_k, head_dim). value may have a head dim of its own.
        score_mod: a function of (score, b, h, q_idx, kv_idx) that returns the new score.
        block_mask: torch's own. Its mask_mod decides within the partial blocks, and only there.
        enable_gqa: key and value may have fewer heads than query, each shared by a run of query's.
        kernel_options: they tune torch's kernels, and are ignored.
        return_aux: torch's AuxRequest, for the log-sum-exp and each row's largest score.

    Returns:
        The output, which is contiguous if query is. With `return_lse` or `return_aux` it is a pair, as in torch.
    """
    _check(query, key, value, enable_gqa)
    check_flag("return_lse", return_lse)
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux cannot both be given. Ask for the LSE with AuxRequest(lse=True)")
    blocks, mask_mod = (None, None) if block_mask is None else _translated(block_mask, query, key)
    wants_max = return_aux is not None and bool(return_aux.max_scores)
    q, k, v = (x.expand(query.shape[0], -1, -1, -1).transpose(1, 2) for x in (query, key, value))
    options: dict[str, Any] = {"return_lse": True, "return_max": wants_max}
    out, lse, *row_max = attention(
        q, k, v, scale=scale, block_mask=blocks, score_mod=score_mod, mask_mod=mask_mod, **options
    )
    out = out.transpose(1, 2).contiguous() if query.is_contiguous() else out.transpose(1, 2)
    if return_aux is None:
        return (out, lse) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(lse if return_aux.lse else None, row_max[0] if wants_max else None)


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    check_flag("enable_gqa", enable_gqa)
    for name, x in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, x)
        if x.ndim != 4:
            raise ValueError(f"{name} must have shape (batch, heads, seqlen, head_dim), got {tuple(x.shape)}")
        if not broadcasts(x.shape[0], query.shape[0]):
            raise ValueError(f"{name} must have a batch of 1 or query's, {query.shape[0]}, got {x.shape[0]}")
    if key.shape[1] != query.shape[1] and not (enable_gqa and key.shape[1] and query.shape[1] % key.shape[1] == 0):
        rule = "must divide" if enable_gqa else "must, unless enable_gqa=True, equal"
        raise ValueError(f"key's number of heads {rule} query's {query.shape[1]}, got {key.shape[1]}")


class Blocks(NamedTuple):
    """One of torch's block masks, as booleans of shape (batch or 1, heads or 1, query blocks, key blocks)."""

    listed: Tensor
    full: Tensor
    own: BlockMask | None  # of the listed ones, if it can have their size


# Converting takes some twenty launches. Beside each result stand the tensors that it came from, and their versions,
# which are followed by the mask's sizes.
CONVERTED: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], list[Any], Blocks]] = weakref.WeakKeyDictionary()


def _translated(block_mask: "flex.BlockMask", query: Tensor, key: Tensor) -> tuple[BlockMask | None, MaskMod]:
    if not hasattr(block_mask, "kv_num_blocks"):
        got = f"{type(block_mask).__module__}.{type(block_mask).__name__}"
        raise TypeError(f"block_mask must be a torch.nn.attention.flex_attention.BlockMask, got {got}")
    check_device("block_mask", block_mask.kv_num_blocks, query)
    shape, wanted = tuple(block_mask.shape), (*query.shape[:3], key.shape[2])
    if len(shape) != 4 or shape[2:] != wanted[2:] or not all(broadcasts(shape[axis], wanted[axis]) for axis in (0, 1)):
        raise ValueError(f"block_mask must be made for (batch or 1, heads or 1, queries, keys) = {wanted}, got {shape}")
    (listed, full, own), (height, width) = _blocks_of(block_mask), block_mask.BLOCK_SIZE
    within_blocks = block_mask.mask_mod

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        block = b if full.shape[0] > 1 else 0, h if full.shape[1] > 1 else 0, q_idx // height, kv_idx // width
        visible = full[block] | within_blocks(b, h, q_idx, kv_idx)
        return visible if own is not None else visible & listed[block]

    return own, mask_mod


def _blocks_of(block_mask: "flex.BlockMask") -> Blocks:
    given = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    lists = [x for x in given if x is not None]
    # A graph has to read the lists again whenever it runs.
    if not is_eager(*lists) or (lists[0].is_cuda and torch.cuda.is_current_stream_capturing()):
        return _converted(block_mask)
    versions = [*map(version_of, lists), block_mask.seq_lengths, block_mask.BLOCK_SIZE]
    kept = CONVERTED.get(block_mask)
    if kept is None or None in versions or versions != kept[1] or any(map(is_not, lists, kept[0])):
        with torch.inference_mode(False):  # A later call may have to save the result for its backward.
            CONVERTED[block_mask] = kept = lists, versions, _converted(block_mask)
    return kept[2]


def _converted(block_mask: "flex.BlockMask") -> Blocks:
    (seqlen_q, seqlen_k), (height, width) = block_mask.seq_lengths, block_mask.BLOCK_SIZE
    rows, columns = (seqlen_q + height - 1) // height, (seqlen_k + width - 1) // width

    def spelled_out(counts: Tensor, indices: Tensor) -> Tensor:
        if counts.shape[2] < rows:
            raise ValueError(f"block_mask must list {rows} blocks of queries for its length, got {counts.shape[2]}")
        is_used = torch.arange(indices.shape[3], device=indices.device) < counts[..., None]
        places = indices.long().clamp(0, columns).masked_fill(~is_used, columns)
        return is_used.new_zeros(*counts.shape, columns + 1).scatter(3, places, True)[:, :, :rows, :columns]

    partial = spelled_out(block_mask.kv_num_blocks, block_mask.kv_indices)
    if block_mask.full_kv_num_blocks is None or block_mask.full_kv_indices is None:
        full = torch.zeros_like(partial)
    else:
        full = spelled_out(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    listed = partial | full
    full = full.expand_as(listed).contiguous()
    own = BlockMask(listed, height) if height == width and takes_block_size(height) else None
    return Blocks(listed, full, own)
