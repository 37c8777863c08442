"""Compile v1 and v2 for the architecture named on the command line, and print each kernel's needs as JSON."""

import json
import sys

import torch
import triton

from flashtrio import BlockMask
from flashtrio.api.checks import DTYPES, INTEGERS, checked_params
from flashtrio.api.dispatch import OF_MODS
from flashtrio.decode import append as appending
from flashtrio.decode import forward as decoding
from flashtrio.mods.program import FLOAT_FUNCTIONS
from flashtrio.params import AttentionParams, Cache, Direction, Rotary, Varlen
from flashtrio.v1 import backward as v1_backward
from flashtrio.v1 import forward as v1_forward
from flashtrio.v2 import backward as v2_backward
from flashtrio.v2 import forward as v2_forward
from flashtrio.v2 import tangent as v2_tangent

from .backends import EVERY_CASE
from .offline import compiling_for

ARCH = int(sys.argv[1])
PAIRS, BOUNDS = torch.ones(1, 2, 256, 256), torch.tensor([0, 9, 256], dtype=torch.int32)
DROPPED = AttentionParams(0.1, causal=True, dropout_p=0.1, seed=torch.ones(1, dtype=torch.int64))
LOADED = DROPPED._replace(mask=PAIRS.bool())
CHANGED = DROPPED._replace(window=(9, 9), softcap=3.0, alibi_slopes=torch.ones(1, 2), sinks=torch.ones(2))
TRAINED = CHANGED._replace(mask=PAIRS.bool(), bias_gradient=True)
TABLE, DOCUMENTS = torch.ones(2, 33, requires_grad=True), torch.ones(256, dtype=torch.int32)
OF_EVERY_DTYPE = [torch.ones(9, dtype=each) for each in (torch.bool, *INTEGERS, *DTYPES) if each != torch.float64]


def relative(s, b, h, i, j):
    return s * TABLE[h, 0] + TABLE[h, (i - j).clamp(-16, 16)]


def same_document(b, h, i, j):
    return DOCUMENTS[i] == DOCUMENTS[j]


def every_primitive(s, b, h, i, j):
    whole = ((i << b >> h) // (j - 3) & 2**40 | i ^ j).clamp(1, 9).abs()
    functions = sum(getattr(torch, name)(x) for name in FLOAT_FUNCTIONS for x in (s / 3.0, i / j))
    loads = sum(x[j].float() for x in OF_EVERY_DTYPE) + TABLE[h, i] + TABLE[b, j]
    return torch.where((i < j) & (s <= 1) | (b == h) ^ s.bool(), functions * s.abs(), loads - whole * s.int())


def with_mods(params, **mods):
    x = torch.zeros(1, 256, 2, 64)
    recorded = checked_params(x, x, **mods)
    return params._replace(**{name: getattr(recorded, name) for name in (*mods, *OF_MODS)})


OPTIONS = {
    "plain": AttentionParams(0.1),
    "padded": DROPPED._replace(causal=False, mask=PAIRS[:, :, :1].bool()),
    "loaded": LOADED,
    "sparse": LOADED._replace(block_mask=BlockMask.local(256)._lists),
    "packed": CHANGED._replace(varlen=Varlen(BOUNDS, BOUNDS, 256, 256)),
    # The most that each of v2's tables must leave room for.
    "key bias": TRAINED._replace(bias=PAIRS[:, :, :1]),
    "half bias": TRAINED._replace(bias=PAIRS.half(), mask=PAIRS[:, :, :1].bool()),
    "everything": TRAINED._replace(bias=PAIRS, block_mask=BlockMask.local(256)._lists),
}
OPTIONS |= {
    "mods": with_mods(OPTIONS["plain"], score_mod=relative, mask_mod=same_document),
    "everything and mods": with_mods(OPTIONS["everything"], score_mod=relative, mask_mod=same_document),
    "loaded and mask_mod": with_mods(LOADED, mask_mod=same_document),
    "every primitive": with_mods(OPTIONS["plain"], score_mod=every_primitive),
}
V1, FORWARD = ("v1_forward", "v1_backward"), ("v2_forward",)
V2 = (*FORWARD, "v2_backward")
ALL_OF_V2 = (*V2, "v2_deterministic_dq", "v2_bias_gradient")
CASES = [  # kernels, options, head dims, dtype
    (V1, "plain", (64, 128, 256), torch.bfloat16),
    (V2, "plain", (64, 128, 256), torch.bfloat16),
    (("v1_preprocess", *V1), "padded", (256,), torch.bfloat16),
    (V1, "loaded", (64, 256), torch.bfloat16),
    (V1, "sparse", (64, 128), torch.bfloat16),
    (("v2_preprocess", *FORWARD), "packed", (256,), torch.bfloat16),
    (FORWARD, "key bias", (128, 256), torch.bfloat16),
    (ALL_OF_V2, "half bias", (128,), torch.bfloat16),
    (FORWARD, "half bias", (256,), torch.bfloat16),
    (ALL_OF_V2, "everything", (64, 128, 256, 512), torch.bfloat16),
    (V2, "mods", (64, 256), torch.bfloat16),
    (ALL_OF_V2, "everything and mods", (256,), torch.bfloat16),
    (("v2_backward",), "every primitive", (64,), torch.bfloat16),
]
# Float32 has the same tiles on every card, and is slow to compile. Only in sm_80's shared memory is the fit close.
if ARCH == 80 or EVERY_CASE:
    CASES.append((ALL_OF_V2, "everything", (512,), torch.float32))


def needs(arch, kernels, options, head_dim, dtype):
    x = torch.zeros(1, 256, 2, head_dim, dtype=dtype)
    params = OPTIONS[options]._replace(saves_low_bits=dtype != torch.float32)
    forward, backward = (v1_forward, v1_backward) if kernels[0].startswith("v1") else (v2_forward, v2_backward)
    fully = (arch, options, forward) == (90, "plain", v2_forward)  # registers and spills are checked for these alone
    with compiling_for(arch, set(kernels) - {"v2_deterministic_dq"}, fully) as found:
        result = forward.forward(x, x, x, params)
        backward.backward(x, None, x, x, x, result, params)
    with compiling_for(arch, set(kernels) & {"v2_deterministic_dq"}) as ordered:
        backward.backward(x, None, x, x, x, result, params._replace(deterministic=True))
    assert len(found + ordered) == len(kernels)
    return [kernel | {"head_dim": head_dim, "dtype": str(dtype), "options": options} for kernel in found + ordered]


def tangent_needs(arch, options, head_dim):
    x, params = torch.zeros(1, 256, 2, head_dim, dtype=torch.bfloat16), OPTIONS[options]
    with compiling_for(arch, ["v2_tangent"]) as found:
        v2_tangent.tangent(x, x, x, Direction(x, x, x, None, params.sinks), params, x, x.to(torch.int8))
    (kernel,) = found
    return [kernel | {"head_dim": head_dim, "dtype": str(x.dtype), "options": options}]


def decoding_needs(arch, head_dim, dtype, queries, page_size=16, paged=True):
    x, table = torch.zeros(1, page_size, 1, head_dim, dtype=dtype), torch.zeros(1, 1024 // page_size, dtype=torch.int32)
    params = CHANGED._replace(alibi_slopes=None, sinks=None, window=None)
    cache = Cache(table[:, 0], None, table if paged else None)
    with compiling_for(arch, ["decode_split_kv", "decode_combine"]) as found:
        given = x.new_zeros(1, queries, 1, head_dim), x, x, params, cache
        decoding.reader_for(*given, False)(*given)
    assert len(found) == 2
    return [kernel | {"head_dim": head_dim, "dtype": str(dtype), "options": "cache"} for kernel in found]


def serving_needs(arch, head_dim, value_dim, dtype, has_qv):
    """A packed call with every feature, and its append."""
    q, k, v = (torch.zeros(1, 32, 2, size, dtype=torch.bfloat16) for size in (head_dim, head_dim, value_dim))
    caches, numbers = (k.to(dtype), v.to(dtype)), torch.zeros(1, 32, dtype=torch.int32)
    descale, bounds = torch.ones(1, 2) if dtype.itemsize == 1 else None, numbers[0, :2]
    tree = torch.zeros(1, 32, 8, dtype=torch.bool)
    cache = Cache(bounds[:1], bounds[:1], numbers, bounds, bounds, v if has_qv else None, None, descale, descale, tree)
    cache, angles = cache._replace(depths=None if has_qv else numbers, added=32, chunk=7), torch.zeros(9, 16)
    params = CHANGED._replace(alibi_slopes=None, sinks=None, window=None, deterministic=not has_qv)
    written = q, k, v, *caches, cache, Rotary(angles, angles, None, False, False) if has_qv else None
    with compiling_for(arch, ["decode_split_kv", "decode_append"]) as found:
        appending.writer_for(*written)(*written)
        decoding.reader_for(q, *caches, params, cache, False)(q, *caches, params, cache)
    assert len(found) == 2
    return [kernel | {"head_dim": value_dim, "dtype": str(q.dtype), "options": "serving"} for kernel in found]


triton.knobs.compilation.disable_line_info = True
report = []
for kernels, options, head_dims, dtype in CASES:
    for head_dim in head_dims:
        report += needs(ARCH, kernels, options, head_dim, dtype)
for case in (("packed", 64), ("sparse", 128), ("loaded", 256), ("loaded and mask_mod", 256)):
    report += tangent_needs(ARCH, *case)
for case in ((128, torch.bfloat16, 1), (256, torch.bfloat16, 64), (512, torch.bfloat16, 64), (512, torch.float32, 1)):
    report += decoding_needs(ARCH, *case)
for lookup in ((256, True), (1024, True), (1024, False)):  # a page for each block, for each sequence, and no table
    report += decoding_needs(ARCH, 128, torch.bfloat16, 1, *lookup)
for case in ((128, 128, torch.float8_e4m3fn, False), (64, 512, torch.bfloat16, True)):
    report += serving_needs(ARCH, *case)
print(json.dumps(report))
