"""FlashAttention-3's functions without a cache."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, featured_versions, kernels_need_gpu, needs_gpu, runs_v3
from support.checks import assert_within_rule, compare, everything, incoming, inputs
from support.drop_in import assert_same, both_ways, by_keyword, chunk_mask, compiled, ints, running_on, scores_of_qv
from support.features import captured, random
from support.fp8 import E4M3, assert_as_rounding_explains, normal, placed
from support.varlen import longest, one_by_one, packed_inputs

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
    with pytest.raises(TypeError, match="k must have q's dtype"):
        flash_attn_func(e4m3[0].bfloat16(), *e4m3[1:], **descales)
    with pytest.raises(ValueError, match=r"q_descale must have shape \(4, 2\)"):
        flash_attn_func(*e4m3, q_descale=random(4, 3))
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


@pytest.mark.parametrize("how", ["eager", "compiled"])
@pytest.mark.parametrize("name", ["q", "k", "v", "k_descale"])
@each_layout
def test_e4m3_inputs_may_require_a_gradient_but_a_backward_raises(varlen, name, how):
    if how == "compiled" and (varlen or name != "q"):
        kernels_need_gpu(3)
    given, descales = fp8_case(*([(50,), (63,)] if varlen else [(4, 50), (4, 63)]))
    named, attend = dict(zip("qkv", given, strict=True)) | descales, face(by_keyword, varlen)
    want, _ = attend(**named)
    named[name].requires_grad_()
    out, _ = (compiled(attend) if how == "compiled" else attend)(**named)
    assert torch.equal(out, want)
    with pytest.raises(NotImplementedError, match="float8_e4m3fn inputs has no gradient"):
        out.sum().backward()


def test_descales_beside_other_dtypes_are_ignored_as_in_fa3():
    given, (_, descales) = tensors(False), fp8_case((4, 5), (4, 5))
    assert torch.equal(flash_attn_func(*given, **descales), flash_attn_func(*given))


@featured_versions
@pytest.mark.parametrize("used", [False, True], ids=["all", "used"])
@pytest.mark.parametrize("small", ["q", "k"])
def test_chunks_follow_the_true_lengths_whatever_max_seqlen_says(version, small, used):
    (q, k, v), named = tensors(True), {"attention_chunk": 8, f"max_seqlen_{small}": 3}
    named |= {"seqused_k": ints(USED_K)} if used else {}
    reference = partial(by_definition, chunk=8, used_k=USED_K if used else None)
    with running_on(version):
        compare(face(by_keyword, True, **named), reference, q, k, v, *incoming(q, v, False))


def test_compiled_chunks_follow_the_true_lengths():
    (q, k, v), bounds = packed_inputs(32, 32), ints([0, 32])
    out = compiled(flash_attn_varlen_func)(q, k, v, bounds, bounds, 16, 16, attention_chunk=8)
    assert torch.equal(out, flash_attn_varlen_func(q, k, v, bounds, bounds, 32, 32, attention_chunk=8))
    assert out[16:].any(2).all()


def test_the_number_of_pieces_is_not_batch_times_tokens():
    (q, k, v), bounds = packed_inputs(800, 800, 8), ints(range(0, 801, 8))
    with mock.patch("flashtrio.compat.flash_attn_3._attend.attention_varlen", return_value=(None, None)) as core:
        flash_attn_varlen_func(q, k, v, bounds, bounds, 8, 8, attention_chunk=2)
    assert len(core.call_args.args[3]) <= 800 // 2 + 4 * 100 + 1


@both_ways
@pytest.mark.parametrize("kv_heads", [1, 2], ids=["grouped", "stacked"])
def test_qkvpacked(call, kv_heads):
    q, k, v = inputs(20, 20, kv_heads=kv_heads)

    def attend(q, k, v, return_lse):
        named = (
            {"qkv": torch.cat([q, k, v], 2), "num_heads_q": 2} if kv_heads == 1 else {"qkv": torch.stack([q, k, v], 2)}
        )
        named |= {name: x for name, x in OPTIONS.items() if name not in ("num_splits", "pack_gqa")}
        return call(flash_attn_interface.flash_attn_qkvpacked_func, **named, attention_chunk=7, return_attn_probs=True)

    reference = partial(standard_attention, mask=chunk_mask(20, 20, 7), **CORE_OPTIONS)
    compare(attend, reference, q, k, v, *incoming(q, v, True))
    with pytest.raises(ValueError, match="then equally many of k and of v, got 5 in all"):
        flash_attn_interface.flash_attn_qkvpacked_func(torch.cat([q, q, q[:, :, :1]], 2), num_heads_q=2)


@both_ways
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_combine_gives_attention_over_all_keys(call, dtype):
    q, k, v = inputs(5, 12, dtype=torch.float32)
    parts = [flash_attn_func(q, k[:, a:b], v[:, a:b], return_attn_probs=True) for a, b in ((0, 5), (5, 5), (5, 12))]
    outs, lses = (torch.stack(each) for each in zip(*parts, strict=True))
    outs[1] = torch.nan  # FA3 leaves a part that saw no key unwritten
    combine = partial(call, flash_attn_interface.flash_attn_combine, out_partial=outs, lse_partial=lses.mT)
    (out, lse), (want, want_lse) = combine(out_dtype=dtype), standard_attention(q, k, v, return_lse=True)
    torch.testing.assert_close(out, want.to(dtype or q.dtype))
    torch.testing.assert_close(lse, want_lse.mT)

    buffer = torch.empty_like(out)
    assert combine(out=buffer, out_dtype=dtype)[0] is buffer and torch.equal(buffer, out)
    with pytest.raises(ValueError, match=r"lse_partial must have shape \(3, 2, 5, 2\)"):
        combine(lse_partial=lses)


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
