"""The `_flash_attn_*` forward and backward functions, called as diffusers and ring attention libraries call them."""

import inspect
from functools import partial

import pytest
import torch
from support.backends import featured_versions
from support.checks import assert_within_rule, everything, inputs, next_choice_for
from support.drop_in import assert_same, compiled, ints, running_on
from support.features import random
from support.varlen import longest, one_by_one, packed_inputs

from flashtrio import merge_attention
from flashtrio.compat.flash_attn import flash_attn_interface as fa2
from flashtrio.compat.flash_attn_3 import flash_attn_interface as fa3
from flashtrio.reference import standard_attention

CU_Q, CU_K = [0, 0, 9, 40, 45], [0, 7, 40, 60, 60]
TAIL = "dropout_p softmax_scale causal window_size_left window_size_right softcap alibi_slopes"
BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
SAVED = "dout q k v out softmax_lse"
ORDERS = {
    fa2._wrapped_flash_attn_forward: f"q k v {TAIL} return_softmax",
    fa2._wrapped_flash_attn_backward: f"{SAVED} dq dk dv {TAIL} deterministic rng_state",
    fa2._wrapped_flash_attn_varlen_forward: (
        f"q k v {BOUNDS} {TAIL} return_softmax block_table leftpad_k seqused_k zero_tensors num_splits"
    ),
    fa2._wrapped_flash_attn_varlen_backward: f"{SAVED} dq dk dv {BOUNDS} {TAIL} deterministic rng_state zero_tensors",
    fa3._flash_attn_forward: (
        "q k v k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k max_seqlen_q "
        "max_seqlen_k page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale k_descale "
        "v_descale softmax_scale causal window_size_left window_size_right attention_chunk softcap rotary_interleaved "
        "scheduler_metadata num_splits pack_gqa sm_margin"
    ),
    fa3._flash_attn_backward: (
        f"{SAVED} cu_seqlens_q cu_seqlens_k sequed_q sequed_k max_seqlen_q max_seqlen_k dq dk dv softmax_scale "
        "is_causal window_size_left window_size_right softcap deterministic sm_margin"
    ),
}

both_faces = pytest.mark.parametrize("face", [fa2, fa3], ids=["fa2", "fa3"])
each_layout = pytest.mark.parametrize("varlen", [False, True], ids=["batch", "varlen"])


def test_the_arguments_are_in_the_originals_order():
    for function, order in ORDERS.items():
        assert inspect.getfullargspec(function).args == order.split()


def passes(face, varlen=False, scale=None, causal=False, window=(-1, -1), softcap=0.0, dropout_p=0.0, slopes=None):
    """The forward, which returns (out, lse, state), and the backward, which returns the gradients by name."""
    named = {"softmax_scale": scale, "window_size_left": window[0], "window_size_right": window[1], "softcap": softcap}
    if varlen:
        named |= dict(zip(BOUNDS.split(), (ints(CU_Q), ints(CU_K), longest(CU_Q), longest(CU_K)), strict=True))
    if face is fa2:
        named |= {"dropout_p": dropout_p, "alibi_slopes": slopes, "causal": causal}
        infix = "varlen_" * varlen
        there = partial(getattr(fa2, f"_flash_attn_{infix}forward"), **named, return_softmax=False)
        back = partial(getattr(fa2, f"_flash_attn_{infix}backward"), **named, deterministic=False)
    else:
        there = partial(fa3._flash_attn_forward, **named, causal=causal)
        back = partial(fa3._flash_attn_backward, **named, is_causal=causal)

    def forward(q, k, v):
        out, lse, _, state = there(q, k, v)
        return out, lse, {"rng_state": state} if face is fa2 else {}

    def backward(dout, q, k, v, out, lse, state):
        dk, dv = k.new_full((*k.shape[:-2], 2, *k.shape[-2:]), torch.nan).unbind(-3)  # as a packed kv's gradient
        gradients = {"dq": torch.full_like(q, torch.nan), "dk": dk, "dv": dv}
        delta = back(dout, q, k, v, out, lse, **gradients, **state)
        return gradients | {"delta": delta}

    return forward, backward


def run(forward, backward, q, k, v, dout):
    out, lse, state = forward(q, k, v)
    return {"out": out} | backward(dout, q, k, v, out, lse, state)


def assert_right(got, reference, q, k, v, dout):
    standard, exact = (everything(reference, *x, dout) for x in ((q, k, v), (q.double(), k.double(), v.double())))
    for name in ("out", "dq", "dk", "dv"):
        assert_within_rule(name, got[name], standard[name], exact[name])


def case(varlen):
    q, k, v = (packed_inputs if varlen else partial(inputs, batch=4))(45, 60, kv_heads=1)
    reference = partial(one_by_one, cu_q=CU_Q, cu_k=CU_K) if varlen else standard_attention
    return (q, k, v, torch.randn_like(q)), reference


@featured_versions
@both_faces
@each_layout
@pytest.mark.parametrize("scale", [0.2, -0.2, 0.0])
def test_the_two_passes_give_attention_and_its_gradients(version, face, varlen, scale):
    (tensors, reference), slopes = case(varlen), random(4, 2).abs() / 8 if face is fa2 else None
    with running_on(version):
        got = run(*passes(face, varlen, scale, False, (17, 3), 2.0, slopes=slopes), *tensors)
    assert_right(got, partial(reference, scale=scale, window=(17, 3), softcap=2.0, alibi_slopes=slopes), *tensors)
    torch.testing.assert_close(got["delta"], (got["out"].float() * tensors[3]).sum(-1).mT)


@featured_versions
@both_faces
def test_a_ring_passes_an_output_and_an_lse_that_cover_more_keys(version, face):
    (q, k, v), whole, last = inputs(20, 40, kv_heads=1), passes(face), passes(face, causal=True)
    dout, parts = torch.randn_like(q), [(*whole, k[:, :20], v[:, :20]), (*last, k[:, 20:], v[:, 20:])]
    with running_on(version):
        outs, lses, states = zip(*(forward(q, *kv) for forward, _, *kv in parts), strict=True)
        out, lse = merge_attention(outs, lses)
        first, second = (backward(dout, q, *kv, out, lse, states[0]) for _, backward, *kv in parts)
    got = {name: torch.cat([first[name], second[name]], 1) for name in ("dk", "dv")}
    got |= {"out": out, "dq": first["dq"] + second["dq"]}
    assert_right(got, partial(standard_attention, causal=True), q, k, v, dout)


@featured_versions
@pytest.mark.parametrize("mark", [torch.inf, -torch.inf])
def test_either_infinity_marks_a_row_with_no_key(version, mark):
    (q, k, v), (forward, backward) = inputs(9, 4), passes(fa2, causal=True)
    dout = torch.randn_like(q)
    with running_on(version):
        out, lse, state = forward(q, k, v)
        got = backward(dout, q, k, v, out, lse.masked_fill(lse.isinf(), mark), state)
    assert_right(got | {"out": out}, partial(standard_attention, causal=True), q, k, v, dout)


@featured_versions
@each_layout
def test_rng_state_carries_the_dropout_to_the_backward(version, varlen):
    ((q, k, v, dout), reference), (forward, backward) = case(varlen), passes(fa2, varlen, dropout_p=0.25)
    keep = next_choice_for(4, 2, 45, 60, 0.25, q.device)
    with running_on(version):
        out, lse, state = forward(q, k, v)
        following = next_choice_for(4, 2, 45, 60, 0.25, q.device)
        got = backward(dout, q, k, v, out, lse, state)
    assert_right(got | {"out": out}, partial(reference, dropout_p=0.25, keep=keep), q, k, v, dout)
    assert torch.equal(next_choice_for(4, 2, 45, 60, 0.25, q.device), following), "the backward drew a number"
    with pytest.raises(ValueError, match="rng_state must be what the forward returned"):
        backward(dout, q, k, v, out, lse, {})


@pytest.mark.parametrize(("face", "varlen"), [(fa2, False), (fa3, True)], ids=["fa2", "fa3"])
def test_torch_compile(face, varlen):
    tensors, both = case(varlen)[0], partial(run, *passes(face, varlen, causal=True))
    assert_same(compiled(lambda *x: both(*x))(*tensors), both(*tensors))


@pytest.mark.parametrize("kind", ["fa2", "fa2 paged", "fa3"])
def test_keys_run_from_leftpad_k_to_seqused_k(kind):
    q, (k, v) = random(5, 2, 64).half(), random(2, 32, 2, 64).half()
    kept = [*range(2, 9), *range(16, 29)]
    want = fa2.flash_attn_varlen_func(q, k[kept], v[kept], ints([0, 2, 5]), ints([0, 7, 20]), 3, 13, causal=True)
    unused = sorted({*range(32)} - {*kept})
    k[unused] = v[unused] = torch.nan
    named = dict(zip(BOUNDS.split(), (ints([0, 2, 5]), ints([0, 16, 32]), 3, 16), strict=True))
    named |= {"leftpad_k": ints([2, 0]), "seqused_k": ints([9, 13]), "causal": True, "softmax_scale": None}
    if kind == "fa2 paged":
        k, v, named["block_table"] = k.view(4, 8, 2, 64), v.view(4, 8, 2, 64), ints([[0, 1], [2, 3]])
    forward = fa3._flash_attn_forward if kind == "fa3" else partial(fa2._flash_attn_varlen_forward, dropout_p=0.0)
    torch.testing.assert_close(forward(q, k, v, **named)[0], want, rtol=0, atol=2e-3)
    if kind == "fa2 paged":
        with pytest.raises(RuntimeError, match="num_splits > 1"):
            forward(q, k, v, **named, num_splits=2)


def test_fa3s_forward_is_also_its_cache_call():
    (q, k, v), caches, lengths = inputs(2, 2), random(2, 3, 8, 2, 64).half(), ints([5, 1])
    copies, buffer, rows = caches.clone(), torch.empty_like(q), ints([2, 0])
    want = fa3.flash_attn_with_kvcache(q, *copies, k, v, cache_seqlens=lengths, cache_batch_idx=rows, num_splits=1)
    out, *_ = fa3._flash_attn_forward(q, *caches, k, v, out_=buffer, seqused_k=lengths, kv_batch_idx=rows)
    assert out is buffer and torch.equal(out, want) and torch.equal(caches, copies)


def test_fa3s_passes_take_the_used_lengths_of_a_padded_batch():
    (q, k, v), used = inputs(6, 9), (ints([6, 2]), ints([4, 9]))
    dout, gradients = (
        torch.randn_like(q),
        {f"d{name}": torch.empty_like(x) for name, x in zip("qkv", (q, k, v), strict=True)},
    )
    out, lse, *_ = fa3._flash_attn_forward(q, k, v, seqused_q=used[0], seqused_k=used[1])
    fa3._flash_attn_backward(dout, q, k, v, out, lse, None, None, *used, **gradients)
    rows, cols = (torch.arange(x.shape[1], device=q.device) < n[:, None] for x, n in zip((q, k), used, strict=True))
    mask = rows[:, None, :, None] & cols[:, None, None, :]
    assert_right(gradients | {"out": out}, partial(standard_attention, mask=mask), q, k, v, dout)


@both_faces
def test_a_saved_tensor_that_does_not_match_is_named(face):
    (q, k, v), (forward, backward) = inputs(5, 7), passes(face)
    out, lse, state = forward(q, k, v)
    with pytest.raises(ValueError, match=r"softmax_lse must have shape \(2, 2, 5\)"):
        backward(q, q, k, v, out, lse.mT, state)
    with pytest.raises(TypeError, match="out must be float16"):
        backward(q, q, k, v, out.float(), lse, state)
