"""Making a random case's tensors, and holding its results to the accuracy rule."""

import math

import torch

from flashtrio import BlockMask

from .backends import DEVICE
from .checks import check
from .varlen import bounds, check_varlen

SPARE_ROWS = 16


def laid_out(shape, dtype, order, spare_channels, offset):
    """Random (batch, seqlen, heads, head_dim) inside a buffer of NaN."""
    sizes = dict(zip("bshd", shape, strict=True))
    sizes["s"] = (sizes["s"] + SPARE_ROWS) | 1  # so the length never decides whether a stride is a multiple of 16
    outer = [sizes[axis] + spare_channels * (axis == "d") for axis in order]
    buffer = torch.full((offset + math.prod(outer),), torch.nan, dtype=dtype, device=DEVICE)
    whole = buffer[offset:].view(outer).permute([order.index(axis) for axis in "bshd"])
    return whole[tuple(map(slice, shape))].copy_(_normal(shape))


def _normal(shape):
    """Drawn on the CPU, so that a GPU's failure can be studied without one. dO and dropout's draw still differ."""
    return torch.randn(shape).to(DEVICE)


def _options(case, sizes):
    """`sizes` has those of the axes b, h, q and k."""

    def broadcast(axes, block=1):
        whole = sizes | {axis: -(-sizes[axis] // block) for axis in "qk"}
        return _normal([size if axis in axes else 1 for axis, size in whole.items()])

    variant, settings = case.variant, case.settings
    options = {name: name in variant.features for name in ("causal", "deterministic", "through_lse")}
    options |= {name: settings[name] for name in ("window", "softcap") if name in settings}
    if case.scale is not None:
        options["scale"] = case.scale * variant.head_dim**-0.5
    if "dropout" in settings:
        options["dropout_p"] = settings["dropout"]
    if "alibi" in settings:
        options["alibi_slopes"] = 2 ** (_normal([sizes[axis] for axis in settings["alibi"]]) * 2 - 5)
    if "sinks" in variant.features:
        options["sinks"] = 2 * _normal(sizes["h"])
    if "mask" in settings:
        options["mask"] = broadcast(settings["mask"]) < 0.5
    if "bias" in settings:
        bias = broadcast(settings["bias"][0]).to(getattr(torch, settings["bias"][1]))
        options["bias"] = bias.masked_fill(bias < -2, -torch.inf)
    if "block_mask" in settings:
        options["block_mask"] = BlockMask(broadcast(*settings["block_mask"]) < 0.5, settings["block_mask"][1])
    return options


def run(case):
    torch.manual_seed(case.seed)
    variant, (heads, kv_heads), packed = case.variant, case.heads, "packed" in case.variant.features
    batch, lengths = len(case.queries), (case.queries, case.keys)
    stray = case.seed % 3 * 16  # packed tokens before the first sequence, and after the last
    queries, keys = (sum(each) + 2 * stray if packed else max(each, default=7) for each in lengths)
    shapes = (queries, heads, variant.head_dim), (keys, kv_heads, variant.head_dim), (keys, kv_heads, variant.value_dim)
    q, k, v = (
        laid_out((1 if packed else batch, *shape), getattr(torch, variant.dtype), *layout)
        for shape, layout in zip(shapes, case.layouts, strict=True)
    )
    options = _options(case, {"b": batch, "h": heads, "q": queries, "k": keys})
    if packed:
        check_varlen(variant.version, q[0], k[0], v[0], *(bounds(each, stray) for each in lengths), **options)
    else:
        check(variant.version, q, k, v, **options)


def failures(cases):
    """A line for each case that fails, and the call that replays it."""
    found = []
    for case in cases:
        try:
            run(case)
        except Exception as error:
            found.append(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}\n    run({case!r})")
            if isinstance(error, torch.AcceleratorError):  # every later launch would fail too
                break
    return found
