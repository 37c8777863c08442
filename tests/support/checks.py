"""Inputs, and the accuracy rule that every kernel is held to."""

import contextlib
from functools import partial
from unittest import mock

import torch

import flashtrio
from flashtrio import _torch
from flashtrio.params import AttentionParams
from flashtrio.portable.dropout import kept
from flashtrio.reference import exact_attention, standard_attention

from .backends import DEVICE


def inputs(
    seqlen_q, seqlen_k, head_dim=64, dtype=torch.float16, batch=2, heads=2, kv_heads=None, spread=1.0, value_dim=None
):
    """Random q, k and v, each followed by rows of NaN that a kernel must never let into its result."""
    tensors, keys = [], (seqlen_k, kv_heads or heads)
    for seqlen, *sizes in ((seqlen_q, heads, head_dim), (*keys, head_dim), (*keys, value_dim or head_dim)):
        padded = torch.full((batch, seqlen + 3, *sizes), torch.nan, dtype=dtype, device=DEVICE)
        tensors.append(padded[:, :seqlen].normal_(0, spread))
    return tensors


def filled(seqlen, value, dtype=torch.float16):
    return torch.full((1, seqlen, 1, 64), value, dtype=dtype, device=DEVICE)


def ramp(seqlen, dtype=torch.float16):
    """v[j] = j + 1, so that with equal scores the output is the mean of the visible j + 1."""
    return filled(seqlen, 1, dtype).cumsum(1).to(dtype)


def leaves(*tensors):
    return [x.detach().requires_grad_() for x in tensors]


def _filling(empty_strided):
    def allocate(*arguments):
        x = empty_strided(*arguments)
        return x.copy_(torch.empty_like(x)) if torch._C._get_deterministic_algorithms() else x

    return allocate


# The library's own allocator knows nothing of the mode that `fresh_memory_is_nan` sets.
_torch.EMPTY_STRIDED[:] = map(_filling, _torch.EMPTY_STRIDED)


@contextlib.contextmanager
def fresh_memory_is_nan():
    """In deterministic mode torch.empty fills with NaN, which exposes anything that a kernel leaves unwritten.

    The library is not told of the mode, so that it still runs its default kernels.
    """
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function would import Inductor
    try:
        with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=False):
            yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def compiled_afresh(program):
    """Where there is a driver, NVRTC keeps a cache of its own, and a hit has no log."""
    from flashtrio.jit import compiler

    with mock.patch.object(compiler, "OPTIONS", (*compiler.OPTIONS, "--no-cache")):
        return compiler.compile_program(program)


def everything(attend, q, k, v, dout, dlse=None, **trained):
    """The output, the LSE and the gradients, by name. `trained` may hold a bias and sinks."""
    names, tensors = ("q", "k", "v", *trained), leaves(q, k, v, *trained.values())
    out, lse = attend(*tensors[:3], return_lse=True, **dict(zip(trained, tensors[3:], strict=True)))
    outputs, seeds = ([out], [dout]) if dlse is None else ([out, lse], [dout, dlse])
    grads = torch.autograd.grad(outputs, tensors, [s.to(o.dtype) for s, o in zip(seeds, outputs, strict=True)])
    return {"out": out.detach(), "lse": lse.detach()} | {f"d{name}": x for name, x in zip(names, grads, strict=True)}


def assert_within_rule(name, got, standard, exact, q=None):
    """At most twice standard attention's largest error (gradients: three times), plus one rounding.

    The gradient of a bias or of sinks has no head dim and may have a dtype of its own, so it is judged by `q`'s.
    """
    like = q if name in ("dbias", "dsinks") else got
    assert got.shape == exact.shape, name
    assert got.dtype == standard.dtype, name
    finite = exact.isfinite()
    assert torch.equal(got.isfinite(), finite), f"{name}: the non-finite values lie elsewhere"
    if finite.any():
        factor = 2 if name == "out" else 3 if like.shape[-1] >= 8 else 5
        error, baseline = ((x.double() - exact)[finite].abs().max().item() for x in (got, standard))
        eps = max(torch.finfo(x.dtype).eps for x in (got, like))
        allowed = factor * baseline + eps * max(1, exact[finite].abs().max().item())
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"


def next_dropout_choice(q, k, dropout_p):
    """What the next call with dropout will keep. The generator is left where it was."""
    return next_choice_for(q.shape[0], q.shape[2], q.shape[1], k.shape[1], dropout_p, q.device)


def next_choice_for(batch, heads, seqlen_q, seqlen_k, dropout_p, device):
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        params = AttentionParams(1.0, dropout_p=dropout_p, seed=torch.randint(2**63 - 1, (1,), device=device))
    return kept(params, batch, heads, range(seqlen_q), range(seqlen_k))


def assert_lse_is_close(got, exact):
    assert got.dtype == torch.float32
    torch.testing.assert_close(got.double(), exact, rtol=1e-5, atol=1e-4, equal_nan=True)


def check_forward(version, q, k, v, **options):
    """Hold the output and the LSE to the rule, and return them."""
    with fresh_memory_is_nan():
        out, lse = flashtrio.attention(q, k, v, return_lse=True, version=version, **options)
    exact, exact_lse = exact_attention(q, k, v, return_lse=True, **options)
    assert_within_rule("out", out, standard_attention(q, k, v, **options), exact)
    assert_lse_is_close(lse, exact_lse)
    return out, lse


def spelled_out(block_mask, seqlen_q, seqlen_k):
    """The same pattern as a mask over single scores."""
    rows, cols = (torch.arange(seqlen, device=DEVICE) // block_mask.block_size for seqlen in (seqlen_q, seqlen_k))
    return block_mask.blocks[..., rows[:, None], cols]


def check(version, q, k, v, *, through_lse=False, deterministic=False, block_mask=None, **options):
    """Hold the output, the LSE and the gradients to the rule. Returns ours, and the exact ones."""
    seeds = incoming(q, v, through_lse)
    trained = {name: x for name in ("bias", "sinks") if (x := options.pop(name, None)) is not None}
    keep = next_dropout_choice(q, k, options["dropout_p"]) if options.get("dropout_p") else None
    attend = partial(
        flashtrio.attention, block_mask=block_mask, deterministic=deterministic, version=version, **options
    )
    if block_mask is not None:
        options["mask"] = spelled_out(block_mask, q.shape[1], k.shape[1]) & options.get("mask", True)
    return compare(attend, partial(standard_attention, keep=keep, **options), q, k, v, *seeds, **trained)


def incoming(q, v, through_lse):
    """dO, and dLSE or None."""
    dout = torch.randn(*q.shape[:-1], v.shape[-1], device=q.device).to(q.dtype)
    return dout, torch.randn_like(dout[..., 0]).mT if through_lse else None


def compare(attend, reference, q, k, v, dout, dlse, **trained):
    """`reference` is run in the inputs' dtype and in float64."""
    with fresh_memory_is_nan():
        got = everything(attend, q, k, v, dout, dlse, **trained)
    standard = everything(reference, q, k, v, dout, dlse, **trained)
    wide = {name: x.double() for name, x in trained.items()}
    exact = everything(reference, q.double(), k.double(), v.double(), dout, dlse, **wide)
    for name in got:
        if name != "lse":
            assert_within_rule(name, got[name], standard[name], exact[name], q)
    assert_lse_is_close(got["lse"], exact["lse"])
    return got, exact
