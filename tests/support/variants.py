"""Variants of attention, each written as mods from its paper's definition, and the accuracy rule for calls with mods.

A variant is a function that returns the options of a call. It takes the tensors that it trains by keyword, so that the
reference can run it on wider copies of them.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch.nn import functional

import flashtrio
from flashtrio.reference import standard_attention

from .backends import DEVICE
from .checks import (
    assert_lse_is_close,
    assert_within_rule,
    everything,
    fresh_memory_is_nan,
    incoming,
    next_dropout_choice,
    spelled_out,
)

BATCH, HEADS, KV_HEADS = 2, 4, 2
SEQLEN_Q, SEQLEN_K = 139, 165
SIDE = 12  # of an image, whose 144 pixels are the tokens


class Variant(NamedTuple):
    options: Callable[..., dict]
    seqlens: tuple[int, int]
    shapes: dict[str, tuple[int, ...]]  # of the trained tensors

    def trained(self):
        return {name: torch.randn(shape).to(DEVICE) for name, shape in self.shapes.items()}


VARIANTS = {}


def variant(seqlen=None, **shapes):
    """One `seqlen` serves both the queries and the keys."""

    def register(options):
        VARIANTS[options.__name__] = Variant(options, (seqlen, seqlen) if seqlen else (SEQLEN_Q, SEQLEN_K), shapes)
        return options

    return register


def on_device(numbers):
    return torch.tensor(numbers, device=DEVICE)


def sees_the_past(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


@variant()
def causal():
    """Vaswani et al. (2017), Attention Is All You Need."""
    return {"mask_mod": sees_the_past}


@variant()
def sliding_window(width=37):
    """Jiang et al. (2023), Mistral 7B."""
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (q_idx - kv_idx <= width)}


@variant(seqlen=SEQLEN_K)
def longformer():
    """Beltagy et al. (2020), Longformer: a dilated window, and global tokens that see and are seen by all."""
    is_global = torch.arange(SEQLEN_K, device=DEVICE) % 70 == 3

    def mask_mod(b, h, q_idx, kv_idx):
        ahead = kv_idx - q_idx
        return ((ahead.abs() <= 30) & (ahead % 3 == 0)) | is_global[q_idx] | is_global[kv_idx]

    return {"mask_mod": mask_mod}


@variant()
def prefix_lm():
    """Raffel et al. (2020), T5: every token sees the whole prefix."""
    prefixes = on_device([17, 131])
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (kv_idx < prefixes[b]) | (kv_idx <= q_idx)}


@variant(seqlen=SEQLEN_K)
def documents():
    """Krell et al. (2021), Efficient Sequence Packing without Cross-contamination."""
    lengths = on_device([[1, 127, 37], [90, 5, 70]])
    document = torch.stack([torch.repeat_interleave(each) for each in lengths])
    return {"mask_mod": lambda b, h, q_idx, kv_idx: document[b, q_idx] == document[b][kv_idx]}


@variant(seqlen=SIDE**2)
def neighbourhood(radius=2):
    """Hassani et al. (2023), Neighborhood Attention Transformer: at an edge, the square moves inwards."""

    def is_near(query, key):
        return (query.clamp(radius, SIDE - 1 - radius) - key).abs() <= radius

    def mask_mod(b, h, q_idx, kv_idx):
        return is_near(q_idx // SIDE, kv_idx // SIDE) & is_near(q_idx % SIDE, kv_idx % SIDE)

    return {"mask_mod": mask_mod}


@variant(seqlen=2 * 76)
def block_diffusion(length=76, size=4):
    """Arriola et al. (2025), Block Diffusion: a noised sequence, followed by the clean one."""

    def mask_mod(b, h, q_idx, kv_idx):
        query, key = q_idx % length // size, kv_idx % length // size
        of_noised = torch.where(kv_idx < length, key == query, key < query)
        return torch.where(q_idx < length, of_noised, (kv_idx >= length) & (key <= query))

    return {"mask_mod": mask_mod}


@variant()
def chunked(size=48):
    """Hua et al. (2022), Transformer Quality in Linear Time: its causal attention within each chunk."""
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (q_idx // size == kv_idx // size) & (kv_idx <= q_idx)}


@variant()
def streaming():
    """Xiao et al. (2024), StreamingLLM: the first four tokens, and the latest ones."""
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx) & ((kv_idx < 4) | (q_idx - kv_idx < 20))}


@variant()
def tree():
    """Miao et al. (2024), SpecInfer: each drafted token sees the prompt, its ancestors and itself."""
    is_ancestor, prompt = torch.eye(SEQLEN_Q, dtype=torch.bool), SEQLEN_K - SEQLEN_Q
    for token in range(1, SEQLEN_Q):
        is_ancestor[token] |= is_ancestor[(token - 1) // 3]
    is_ancestor = is_ancestor.to(DEVICE)
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (kv_idx < prompt) | is_ancestor[q_idx, kv_idx - prompt]}


@variant()
def strided(stride=12):
    """Child et al. (2019), Sparse Transformers: one head sees the last `stride` keys, the next every `stride`th."""

    def mask_mod(b, h, q_idx, kv_idx):
        behind = q_idx - kv_idx
        return (behind >= 0) & torch.where(h % 2 == 0, behind <= stride, behind % stride == 0)

    return {"mask_mod": mask_mod}


@variant()
def padding():
    """Devlin et al. (2019), BERT: each sequence has a length of its own."""
    lengths = on_device([130, 9]).int()
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (q_idx < lengths[b]) & (kv_idx < lengths[b])}


@variant()
def windows_by_head():
    """Xu et al. (2025), Multi-Scale Window Attention: each head's window is twice the last one's."""
    return {"mask_mod": lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (q_idx - kv_idx < 8 << h)}


@variant()
def alibi():
    """Press et al. (2022), Train Short, Test Long."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return score - 2 ** (-8 * (h + 1) / HEADS) * (q_idx - kv_idx)

    return {"score_mod": score_mod, "mask_mod": sees_the_past}


@variant()
def softcap(cap=2.0):
    """Gemma Team (2024), Gemma 2."""
    return {"score_mod": lambda score, b, h, q_idx, kv_idx: cap * torch.tanh(score / cap)}


@variant(table=(32, HEADS))
def t5(table, exact=8, farthest=100):
    """Raffel et al. (2020), T5. With these sizes no distance lies on a bucket's edge, where rounding would decide."""

    def score_mod(score, b, h, q_idx, kv_idx):
        distance = (kv_idx - q_idx).abs()
        spread = torch.log(distance.clamp(min=exact) / exact) / math.log(farthest / exact) * exact
        bucket = torch.where(distance <= exact, distance, (exact + spread.long()).clamp(max=2 * exact - 1))
        return score + table[bucket + 2 * exact * (kv_idx > q_idx), h]

    return {"score_mod": score_mod}


@variant(seqlen=SIDE**2, table=(HEADS, 2 * SIDE - 1, 2 * SIDE - 1))
def swin(table):
    """Liu et al. (2021), Swin Transformer: a bias for each offset in two dimensions."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + table[h, q_idx // SIDE - kv_idx // SIDE + SIDE - 1, q_idx % SIDE - kv_idx % SIDE + SIDE - 1]

    return {"score_mod": score_mod}


@variant(seqlen=SEQLEN_K, gates=(BATCH, HEADS, SEQLEN_K))
def forgetting(gates):
    """Lin et al. (2025), Forgetting Transformer: a key fades by the product of the gates that follow it."""
    faded = functional.logsigmoid(gates + 3).cumsum(2)

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + (faded[b, h, q_idx] - faded[b, h, kv_idx])

    return {"score_mod": score_mod, "mask_mod": sees_the_past}


@variant(height=(HEADS,), rate=())
def kerple(height, rate):
    """Chi et al. (2022), KERPLE, with the logarithmic kernel. Softplus keeps its two parameters positive."""

    def score_mod(score, b, h, q_idx, kv_idx):
        distance = (q_idx - kv_idx).abs()
        return score - functional.softplus(height[h]) * torch.log1p(functional.softplus(rate) * distance)

    return {"score_mod": score_mod}


@variant(factors=(HEADS,))
def scalable_softmax(factors):
    """Nakanishi (2025), Scalable-Softmax: the scores grow with the logarithm of the number of visible keys."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return score * (0.3 * factors[h]) * torch.log(q_idx + 1)

    return {"score_mod": score_mod, "mask_mod": sees_the_past}


def with_mods(attend, options_of):
    """`attend` with the options of a variant, which gets the keywords that attention does not know."""

    def call(q, k, v, return_lse, bias=None, sinks=None, **trained):
        own = {name: x for name, x in (("bias", bias), ("sinks", sinks)) if x is not None}
        return attend(q, k, v, return_lse=return_lse, **own, **options_of(**trained))

    return call


def compare_mods(attend, reference, options_of, q, k, v, seeds=None, **trained):
    """As `checks.compare`. The gradient of a captured tensor is a sum of a bias's, and is judged as that is."""
    attend, reference = (with_mods(each, options_of) for each in (attend, reference))
    seeds = seeds or incoming(q, v, through_lse=True)
    with fresh_memory_is_nan():
        got = everything(attend, q, k, v, *seeds, **trained)
    standard = everything(reference, q, k, v, *seeds, **trained)
    wide = {name: x.double() for name, x in trained.items()}
    exact = everything(reference, q.double(), k.double(), v.double(), *seeds, **wide)
    assert_lse_is_close(got["lse"], exact["lse"])
    for name in got:
        if name != "lse":
            try:
                assert_within_rule("dbias" if name[1:] in trained else name, got[name], standard[name], exact[name], q)
            except AssertionError as error:
                error.add_note(f"The result at fault is {name}.")
                raise
    return got, exact


def check_mods(version, options_of, q, k, v, trained=None, *, block_mask=None, **options):
    """As `checks.check`. `trained` holds the variant's tensors, and may hold a bias and sinks."""
    attend = partial(flashtrio.attention, block_mask=block_mask, version=version, **options)
    options.pop("deterministic", None)
    seeds = incoming(q, v, through_lse=True)  # They are drawn first, since dropout's draw must be the next.
    keep = next_dropout_choice(q, k, options["dropout_p"]) if options.get("dropout_p") else None
    if block_mask is not None:
        options["mask"] = spelled_out(block_mask, q.shape[1], k.shape[1]) & options.get("mask", True)
    reference = partial(standard_attention, keep=keep, **options)
    return compare_mods(attend, reference, options_of, q, k, v, seeds, **(trained or {}))
