"""Packed sequences: inputs, the reference one sequence at a time, and the accuracy rule."""

import itertools
from functools import partial

import torch

import flashtrio
from flashtrio.reference import standard_attention

from .backends import DEVICE
from .checks import compare, incoming, inputs, next_choice_for


def bounds(lengths, first=0):
    return list(itertools.accumulate(lengths, initial=first))


def packed_inputs(tokens_q, tokens_k, *sizes, **options):
    return [x[0] for x in inputs(tokens_q, tokens_k, *sizes, batch=1, **options)]


def longest(cu_seqlens):
    return max((end - start for start, end in itertools.pairwise(cu_seqlens)), default=0)


def varlen(cu_q, cu_k, longest_q=None, longest_k=None, **options):
    """attention_varlen as a function of q, k and v. The bounds are lists."""
    cu_seqlens_q, cu_seqlens_k = (torch.tensor(cu, dtype=torch.int32, device=DEVICE) for cu in (cu_q, cu_k))
    return partial(
        flashtrio.attention_varlen, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=longest_q or longest(cu_q), max_seqlen_k=longest_k or longest(cu_k), **options,
    )  # fmt: skip


def one_by_one(q, k, v, *, cu_q, cu_k, keep=None, alibi_slopes=None, sinks=None, **options):
    """Standard attention on each sequence. The queries that are in none see no key."""
    attend = partial(standard_attention, sinks=sinks, **options)
    parts = [attend(q[None, : cu_q[0]], k[None, :0], v[None, :0])]
    for index, spans in enumerate(zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True)):
        own_q, own_k, own_v = q[None, slice(*spans[0])], k[None, slice(*spans[1])], v[None, slice(*spans[1])]
        own_keep = None if keep is None else keep[index, :, : own_q.shape[1], : own_k.shape[1]]
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(cu_q) - 1, -1)[index]
        parts.append(attend(own_q, own_k, own_v, keep=own_keep, alibi_slopes=slopes))
    parts.append(attend(q[None, cu_q[-1] :], k[None, :0], v[None, :0]))
    outs, lses = zip(*parts, strict=True)
    return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]


def check_varlen(version, q, k, v, cu_q, cu_k, *, through_lse=False, deterministic=False, sinks=None, **options):
    """As `checks.check`. Dropout draws for a packed sequence what it would for that row of a batch."""
    seeds, keep = incoming(q, v, through_lse), None
    if options.get("dropout_p"):
        keep = next_choice_for(len(cu_q) - 1, q.shape[1], longest(cu_q), longest(cu_k), options["dropout_p"], q.device)
    attend = varlen(cu_q, cu_k, deterministic=deterministic, version=version, **options)
    reference = partial(one_by_one, cu_q=cu_q, cu_k=cu_k, keep=keep, **options)
    return compare(attend, reference, q, k, v, *seeds, **({} if sinks is None else {"sinks": sinks}))
