"""FlashAttention-3's functions without a cache."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from backends import DEVICE, kernels_need_gpu, needs_gpu, runs_v3
from checks import assert_within_rule, compare, everything, incoming, inputs
from drop_in import assert_same, both_ways, by_keyword, chunk_mask, compiled, ints, scores_of_qv
from features import captured, random
from fp8 import E4M3, assert_as_rounding_explains, normal, placed
from packed import longest, one_by_one, packed_inputs

from flashtrio.compat.flash_attn_3 import flash_attn_func, flash_attn_interface, flash_attn_varlen_func
from flashtrio.reference import standard_attention

CU_Q, CU_K = [2, 2, 11, 42, 47], [0, 7, 40, 60, 60]
USED_Q, USED_K = [0, 6, 29, 5], [3, 27, 12, 0]
TUNING = {"num_splits": 3, "pack_gqa": True, "sm_margin": 8}
OPTIONS = {"softmax_scale": 0.2, "causal": True, "window_size": (17, 3), "softcap": 2.0} | TUNING
CORE_OPTIONS = {"scale": 0.2, "window": (17, 0), "softcap": 2.0}

each_layout = pytest.mark.parametrize("varlen", [False, True], ids=["batch", "varlen"])


def test_both_imports_give_the_same_functions():
    assert flash_attn_interface.flash_attn_func is flash_attn_func


def face(call, varlen, **named):
    if varlen:
        bounds = {"cu_seqlens_q": ints(CU_Q), "cu_seqlens_k": ints(CU_K)}
        named = bounds | {"max_seqlen_q": longest(CU_Q), "max_seqlen_k": longest(CU_K)} | named
    function = flash_attn_varlen_func if varlen else flash_attn_func

    def attend(q, k, v, return_lse=True, **more):
        return call(function, q=q, k=k, v=v, return_attn_probs=return_lse, **named, **more)

    return attend


def tensors(varlen, **sizes):
    return (packed_inputs if varlen else partial(inputs, batch=4))(50, 63, kv_heads=1, **sizes)


def by_definition(q, k, v, return_lse, used_q=None, used_k=None, chunk=0, cu_q=CU_Q, cu_k=CU_K, **options):
    """Packed sequences, as one sequence with a mask."""
    mask = torch.zeros(len(q), len(k), dtype=torch.bool, device=DEVICE)
    left, right = options.pop("window", (len(q) + len(k),) * 2)
    for b, (rows, cols) in enumerate(zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True)):
        seqlen_q, seqlen_k = used_q[b] if used_q else rows[1] - rows[0], used_k[b] if used_k else cols[1] - cols[0]
        own = mask[rows[0] :, cols[0] :][:seqlen_q, :seqlen_k].fill_(True)
        own.copy_(own.triu(seqlen_k - seqlen_q - left).tril(seqlen_k - seqlen_q + right))
        own &= chunk_mask(seqlen_q, seqlen_k, chunk) if chunk else True
    out, lse = standard_attention(q[None], k[None], v[None], mask=mask, return_lse=True, **options)
    return out[0], lse[0]


@both_ways
@each_layout
@pytest.mark.parametrize(("theirs", "ours"), [({}, {}), (OPTIONS, CORE_OPTIONS)], ids=["defaults", "options"])
def test_the_two_functions(call, varlen, theirs, ours):
    (q, k, v), attend = tensors(varlen), face(call, varlen, **theirs)
    reference = partial(one_by_one, cu_q=CU_Q, cu_k=CU_K) if varlen else standard_attention
    got, _ = compare(attend, partial(reference, **ours), q, k, v, *incoming(q, v, through_lse=True))
    assert torch.equal(attend(q, k, v, return_lse=False), got["out"])


@each_layout
def test_deterministic_reaches_the_core(varlen):
    name = f"flashtrio.compat.flash_attn_3._attend.attention{'_varlen' * varlen}"
    with mock.patch(name, return_value=(None, None)) as core:
        face(by_keyword, varlen, deterministic=True)(*tensors(varlen))
    assert core.call_args.kwargs["deterministic"] is True


@both_ways
@pytest.mark.parametrize(("used_q", "used_k"), [(USED_Q, None), (None, USED_K), (USED_Q, USED_K)])
@pytest.mark.parametrize("chunk", [0, 5])
def test_used_lengths(call, used_q, used_k, chunk):
    (q, k, v), named = tensors(True), {"attention_chunk": chunk}
    for side, used in (("q", used_q), ("k", used_k)):
        named |= {f"seqused_{side}": ints(used), f"max_seqlen_{side}": max(used)} if used else {}
    reference = partial(by_definition, used_q=used_q, used_k=used_k, chunk=chunk, **CORE_OPTIONS)
    compare(face(call, True, **named, **OPTIONS), reference, q, k, v, *incoming(q, v, False))


def test_used_lengths_of_a_padded_batch_with_nan_in_the_padding():
    q, k, v = tensors(False)
    used = {"seqused_q": ints(USED_Q), "seqused_k": ints(USED_K)}
    hidden = [torch.arange(x.shape[1], device=DEVICE) >= n[:, None] for x, n in zip((q, k), used.values(), strict=True)]

    def attend(q, k, v, return_lse):
        k, v = (x + torch.where(hidden[1], torch.nan, 0).to(x.dtype)[..., None, None] for x in (k, v))
        return flash_attn_varlen_func(q, k, v, None, None, None, None, **used, return_attn_probs=True)

    mask = ~(hidden[0][:, None, :, None] | hidden[1][:, None, None, :])
    compare(attend, partial(standard_attention, mask=mask), q, k, v, *incoming(q, v, False))


@pytest.mark.parametrize(("seqlen_q", "seqlen_k", "chunk"), [(20, 45, 16), (45, 20, 7), (9, 9, 1), (12, 7, 10**12)])
def test_chunks_of_a_batch(seqlen_q, seqlen_k, chunk):
    q, k, v = inputs(seqlen_q, seqlen_k, kv_heads=1)
    reference = partial(standard_attention, mask=chunk_mask(seqlen_q, seqlen_k, chunk))
    compare(face(by_keyword, False, attention_chunk=chunk), reference, q, k, v, *incoming(q, v, True))


@both_ways
@each_layout
def test_qv(call, varlen):
    q, k, v = tensors(varlen)

    def reference(q, k, v, qv, return_lse):
        bias = scores_of_qv(*((qv[None], v[None]) if varlen else (qv, v)), 128**-0.5)
        return (by_definition if varlen else standard_attention)(q, k, v, return_lse=True, scale=128**-0.5, bias=bias)

    compare(face(call, varlen), reference, q, k, v, *incoming(q, v, False), qv=torch.randn_like(q))


def fp8_case(shape_q, shape_k):
    """e4m3 inputs with four query and two KV heads, and descales for four sequences."""
    q, k, v = (random(*shape, heads, 64).to(E4M3) for shape, heads in ((shape_q, 4), (shape_k, 2), (shape_k, 2)))
    return (q, k, v), {f"{name}_descale": 0.5 + random(4, 2).sigmoid() for name in "qkv"}


@both_ways
@each_layout
def test_fp8_with_options_that_its_kernel_lacks(call, varlen):
    given, descales = fp8_case(*([(50,), (63,)] if varlen else [(4, 50), (4, 63)]))
    out, lse = face(call, varlen, **descales, **OPTIONS)(*given)

    meant = [x.double() for x in given]
    for x, descale, bounds in zip(meant, descales.values(), (CU_Q, CU_K, CU_K), strict=True):
        for b, span in enumerate(itertools.pairwise(bounds)):
            x[slice(*span) if varlen else b] *= descale[b].repeat_interleave(x.shape[-2] // 2)[:, None]
    reference = partial(by_definition if varlen else standard_attention, return_lse=True, **CORE_OPTIONS)
    exact, exact_lse = reference(*meant)
    assert_within_rule("out", out, reference(*(x.bfloat16() for x in meant))[0], exact)
    torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=2.0 * 2**-8)  # a bfloat16 rounding of the cap


@runs_v3
@both_ways
def test_fp8_runs_its_kernel_on_hopper(call, hopper):
    kernels_need_gpu(3)
    given = [placed(x, E4M3) for x in normal(70, 90, batch=2)]
    descales = {f"{name}_descale": 0.5 + torch.rand(2, 1) for name in "qkv"}
    attend = face(call, False, causal=True, softmax_scale=0.1, **{name: x.to(DEVICE) for name, x in descales.items()})
    with mock.patch("flashtrio.compat.flash_attn_3._fp8.widened", side_effect=AssertionError):
        out, lse = attend(*given)
    assert out.dtype == torch.bfloat16
    meant = [x.cpu().double() * descale[..., None, None] for x, descale in zip(given, descales.values(), strict=True)]
    assert_as_rounding_explains(out, lse, *meant, scale=0.1, causal=True)


def test_what_cannot_be_honoured_or_is_wrong_raises():
    (q, k, v), (e4m3, descales) = tensors(False), fp8_case((4, 5), (4, 5))
    with pytest.raises(ValueError, match=r"k_descale is for torch\.float8_e4m3fn inputs"):
        flash_attn_func(q, k, v, k_descale=descales["k_descale"])
    with pytest.raises(ValueError, match=r"q_descale must have shape \(4, 2\)"):
        flash_attn_func(*e4m3, q_descale=random(4, 3))
    with pytest.raises(ValueError, match="v requires a gradient"):
        flash_attn_func(*e4m3[:2], e4m3[2].detach().requires_grad_(), softcap=2.0)
    with pytest.raises(NotImplementedError, match="qv does not work with e4m3"):
        flash_attn_func(*e4m3, qv=e4m3[0])
    with pytest.raises(ValueError, match=r"qv must have shape \(4, 50, 2, 64\)"):
        flash_attn_func(q, k, v, qv=v)
    with pytest.raises(ValueError, match="attention_chunk must be at least 0"):
        flash_attn_func(q, k, v, attention_chunk=-1)
    with pytest.raises(TypeError, match="causal must be True or False"):
        flash_attn_func(q, k, v, 0.0, None, True)  # flash-attn 2's order
    with pytest.raises(TypeError, match="num_splits must be an int"):
        flash_attn_func(q, k, v, num_splits=2.5)

    q, k, v, bounds = (x.cpu() for x in (q[0], k[0], v[0], ints([0, 4, 9])))  # where values are checked
    with pytest.raises(ValueError, match="seqused_k must lie between 0 and its sequence's length, got 5"):
        flash_attn_varlen_func(q, k, v, bounds, bounds, 5, 5, seqused_k=ints([5, 5]).cpu())
    with pytest.raises(ValueError, match="max_seqlen_k, got 5"):
        flash_attn_varlen_func(q, k, v, bounds, bounds, 5, 4, attention_chunk=2)


@each_layout
def test_torch_compile(varlen):
    named = {"seqused_q": ints(USED_Q), "seqused_k": ints(USED_K), "attention_chunk": 5} if varlen else {}
    (q, k, v), attend = tensors(varlen), face(by_keyword, varlen, **named, **OPTIONS)
    dout = torch.randn_like(q)
    assert_same(everything(compiled(attend), q, k, v, dout), everything(attend, q, k, v, dout))


def test_torch_compile_in_fp8():
    given, descales = fp8_case((50,), (63,))
    attend = face(by_keyword, True, **descales, **OPTIONS)
    torch.testing.assert_close(compiled(attend)(*given), attend(*given), rtol=0, atol=0)


@needs_gpu
def test_a_cuda_graph_replays_on_new_used_lengths():
    (q, k, v), used = tensors(True), ints(USED_K)
    attend, dout = face(by_keyword, True, seqused_k=used, attention_chunk=5, **OPTIONS), torch.randn_like(q)
    graph, got = captured(partial(everything, attend, q, k, v, dout))
    used.copy_(ints([7, 4, 20, 0]))
    graph.replay()
    assert_same(got, everything(attend, q, k, v, dout))
