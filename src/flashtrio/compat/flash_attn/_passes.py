"""flash-attn 2's forward and backward passes apart. They are private there, but other libraries call them."""

from typing import Any

import torch
from torch import Tensor

from ...api.checks import check_device, check_dtype
from ...params import Varlen
from .. import _passes
from .._arguments import check_axes, integer
from .._gradients import refusing_backward
from ._keys import attend_in_place, keys_of, reads_in_place
from ._options import FIXED_SLOPES, options_of


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the LSE, an empty S_dmask, and the rng_state that the backward needs for dropout."""
    tail = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    out, lse, seed = _passes.forward(q, k, v, _options(tail, False, return_softmax))
    return *refusing_backward(out, lse, alibi_slopes, why=FIXED_SLOPES), out.new_empty(0), _state_of(seed, out)


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`_flash_attn_forward` within varlen sequences. A sequence's keys are those from leftpad_k up to seqused_k."""
    tail = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    options = _options(tail, False, return_softmax)
    decodes = max_seqlen_q == 1 and options["window"] is None
    if integer("num_splits", num_splits, None) > 1 and block_table is not None and not decodes:
        raise NotImplementedError(
            "with a block_table and a window or several queries, num_splits > 1 is not supported, here or in flash-attn"
        )
    sequences = Varlen(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    if block_table is not None and reads_in_place(q, k, v, options):
        (out, lse), seed = attend_in_place(q, k, v, sequences, options, block_table, leftpad_k, seqused_k), None
    else:
        keys = keys_of(q, k, v, sequences, options["window"], block_table, leftpad_k, seqused_k)
        out, lse, seed = _passes.forward(q, keys.k, keys.v, options, keys.sequences)
        out, lse = keys.marked(out, lse)
    out, lse = refusing_backward(out, lse, alibi_slopes, why=FIXED_SLOPES)
    return out, lse, out.new_empty(0), _state_of(seed, out)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes the gradients into dq, dk and dv, and returns rowsum(dout * out), shaped as the LSE.

    `out` and `softmax_lse` may have been merged over more keys than `k`. The gradients are then these keys' share.
    """
    tail = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    options = _options(tail, deterministic)
    for name, x in (("q", q), ("k", k)):
        check_axes(name, x, "batch", "seqlen", "heads", "head_dim")
    _passes.check_backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv))
    gradients = _passes.backward(dout, q, k, v, out, softmax_lse, options, None, _seed_of(rng_state, options, q))
    return _passes.delivered(gradients, (dq, dk, dv), dout, out)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` within varlen sequences. Tokens in no sequence get zeros, whatever `zero_tensors` says."""
    tail = dropout_p, softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes
    options = _options(tail, deterministic)
    sequences = keys_of(q, k, v, Varlen(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)).sequences
    _passes.check_backward(dout, q, k, v, out, softmax_lse, (dq, dk, dv))
    gradients = _passes.backward(dout, q, k, v, out, softmax_lse, options, sequences, _seed_of(rng_state, options, q))
    return _passes.delivered(gradients, (dq, dk, dv), dout, out)


Tail = tuple[float, float | None, bool, tuple[int, int], float, Tensor | None]


def _options(tail: Tail, deterministic: bool, return_softmax: bool = False) -> dict[str, Any]:
    return options_of(*tail, deterministic, return_softmax, "return_softmax")[0]


def _state_of(seed: Tensor | None, out: Tensor) -> Tensor:
    """flash-attn's rng_state is a seed and an offset. Ours needs no offset."""
    return out.new_zeros(2, dtype=torch.int64) if seed is None else torch.nn.functional.pad(seed, (0, 1))


def _seed_of(state: Tensor | None, options: dict[str, Any], q: Tensor) -> Tensor | None:
    if not options["dropout_p"]:
        return None
    if state is None:
        raise ValueError("with dropout, rng_state must be what the forward returned, or other weights would be dropped")
    check_axes("rng_state", state, 2)
    check_dtype("rng_state", state.dtype, (torch.int64,))
    check_device("rng_state", state, q)
    return state[:1]
