"""flash-attn 2's functions without a cache, and what all the faces promise: their signatures, and no shadowing."""

import inspect
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch
from packaging.version import Version
from setuptools import find_namespace_packages
from support.backends import DEVICE, needs_gpu
from support.checks import (
    assert_within_rule,
    compare,
    everything,
    filled,
    incoming,
    inputs,
    leaves,
    next_choice_for,
    ramp,
)
from support.drop_in import SIGNATURES, assert_same, both_ways, by_keyword, compiled, ints, written_signature
from support.features import captured, random
from support.varlen import longest, one_by_one, packed_inputs

import flashtrio
from flashtrio.compat import flash_attn, flash_attn_3, scaled_dot_product_attention
from flashtrio.compat.flash_attn import bert_padding, flash_attn_func, flash_attn_varlen_func
from flashtrio.reference import standard_attention

SOURCES = Path(__file__).parents[2] / "src"
CU_Q, CU_K = [0, 0, 9, 40, 45], [0, 7, 40, 60, 60]
PUBLIC = [getattr(module, name) for module in (flash_attn, bert_padding, flash_attn_3) for name in module.__all__]
PUBLIC.append(scaled_dot_product_attention)


def test_every_signature_is_its_peers():
    assert len(PUBLIC) == len(SIGNATURES)
    for function in PUBLIC:
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        assert str(inspect.Signature(bare)) == f"({written_signature(function)})", function


@pytest.mark.parametrize("name", ["flash_attn", "flash_attn_3", "flash_attn_interface"])
def test_the_real_packages_are_not_shadowed(name, tmp_path, monkeypatch):
    """Neither by what the wheel holds, nor by importing the faces, which this file has done."""
    installed = {path.split(".")[0] for path in find_namespace_packages(SOURCES) if "egg-info" not in path}
    assert installed | {path.stem for path in SOURCES.glob("*.py")} == {"flashtrio"}
    assert not getattr(sys.modules.get(name), "__name__", "").startswith("flashtrio")
    assert torch.nn.functional.scaled_dot_product_attention is not scaled_dot_product_attention

    (tmp_path / f"{name}.py").touch()
    monkeypatch.setattr(sys, "path", [*sys.path, str(tmp_path)])  # last, so that anything of ours would win
    monkeypatch.delitem(sys.modules, name, raising=False)
    assert not Path(find_spec(name).origin or tmp_path).is_relative_to(Path(flashtrio.__file__).parent)


def test_the_versions_are_those_of_the_interfaces():
    """Libraries compare them to learn which arguments exist. The backward took window_size_left from 2.7 on."""
    assert Version("2.7") <= Version(flash_attn.__version__) < Version("3")
    assert flash_attn_3.__version__.startswith("3.")


def face(call, packing, varlen, **named):
    """One of the six as `checks.compare` wants it, with its inputs and its reference."""
    function = getattr(flash_attn, f"flash_attn_{'varlen_' * varlen}{packing}{'packed_' * bool(packing)}func")
    cu_k = CU_Q if packing == "qkv" else CU_K
    sizes = {"kv_heads": 2 if packing == "qkv" else 1, "batch": 4}
    tensors, reference = inputs(45, cu_k[-1], **sizes), standard_attention
    if varlen:
        tensors, reference = [x[0] for x in tensors], partial(one_by_one, cu_q=CU_Q, cu_k=cu_k)
        for side, bounds in [("", CU_Q)] if packing == "qkv" else [("_q", CU_Q), ("_k", cu_k)]:
            named |= {f"cu_seqlens{side}": ints(bounds), f"max_seqlen{side}": longest(bounds)}

    def attend(q, k, v, return_lse):
        given = {"q": q, "k": k, "v": v}
        if packing:
            given[packing] = torch.stack([given.pop(name) for name in packing], -3)
        if named.get("dropout_p"):  # which returns no LSE
            return call(function, **given, **named), q.new_empty(0)
        out, lse, weights = call(function, **given, **named, return_attn_probs=True)
        assert weights.shape == (0,) and weights.dtype == out.dtype
        return out, lse

    return attend, reference, tensors


each_packing = pytest.mark.parametrize("packing", ["", "kv", "qkv"], ids=["apart", "kv", "qkv"])
each_layout = pytest.mark.parametrize("varlen", [False, True], ids=["batch", "varlen"])


@both_ways
@each_packing
@each_layout
@pytest.mark.parametrize("case", ["defaults", "options"])
def test_the_six_functions(call, packing, varlen, case):
    theirs = ours = {}
    if case == "options":
        slopes = random(4, 2).abs() / 8
        theirs = {"softmax_scale": 0.2, "causal": True, "window_size": (17, 3), "softcap": 2.0, "alibi_slopes": slopes}
        ours = {"scale": 0.2, "window": (17, 0), "softcap": 2.0, "alibi_slopes": slopes}
    attend, reference, (q, k, v) = face(call, packing, varlen, **theirs)
    compare(attend, partial(reference, **ours), q, k, v, *incoming(q, v, through_lse=True))


@both_ways
@each_packing
@each_layout
def test_dropout(call, packing, varlen):
    attend, reference, (q, k, v) = face(call, packing, varlen, dropout_p=0.25)
    seeds = incoming(q, v, through_lse=False)
    keep = next_choice_for(4, 2, q.shape[-3], k.shape[-3], 0.25, q.device)
    results = [
        everything(partial(reference, dropout_p=0.25, keep=keep), *(x.to(dtype) for x in (q, k, v)), *seeds)
        for dtype in (q.dtype, torch.float64)
    ]
    for name, got in everything(attend, q, k, v, *seeds).items():
        if name != "lse":
            assert_within_rule(name, got, results[0][name], results[1][name])


@each_layout
def test_slopes_may_require_a_gradient_but_a_backward_that_reaches_them_raises(varlen):
    slopes = random(2).abs() / 8
    attend, _, tensors = face(by_keyword, "", varlen, alibi_slopes=slopes)
    dout = torch.randn_like(tensors[0])
    want = everything(attend, *tensors, dout)
    slopes.requires_grad_()
    assert_same(everything(attend, *tensors, dout), want)
    with pytest.raises(NotImplementedError, match="alibi_slopes has no gradient"):
        attend(*tensors, return_lse=True)[0].sum().backward()


@each_packing
@each_layout
def test_deterministic_reaches_the_core(packing, varlen):
    attend, _, tensors = face(by_keyword, packing, varlen, deterministic=True)
    name, result = "attention_varlen" if varlen else "attention", (tensors[0], None)
    with mock.patch.object(flash_attn.flash_attn_interface, name, return_value=result) as core:
        attend(*tensors, return_lse=True)
    assert core.call_args.kwargs["deterministic"] is True


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_3.flash_attn_func], ids=["fa2", "fa3"])
class TestBothFlashAttentions:
    @pytest.mark.parametrize(
        ("seqlen_q", "seqlen_k", "options", "want"),
        [
            (2, 5, {"causal": True}, [2.5, 3]),
            (5, 2, {"causal": 1}, [0, 0, 0, 1, 1.5]),
            (1, 8, {"causal": True, "window_size": (3, 0)}, [6.5]),
            (1, 8, {"causal": True, "window_size": [4, -1]}, [6]),
            (3, 4, {"window_size": (-7, 0)}, [1.5, 2, 2.5]),
            (3, 4, {"window_size": (0, -1)}, [3, 3.5, 4]),
            (2, 0, {}, [0, 0]),
            (1, 8, {"window_size": torch.tensor([3, 0])}, [6.5]),
            (1, 8, {"window_size": (torch.tensor(4), numpy.int32(-1))}, [6]),
            (3, 4, {"window_size": numpy.array([-1, 0])}, [1.5, 2, 2.5]),
            (2, 5, {"causal": numpy.True_, "softmax_scale": torch.tensor(0.5), "softcap": torch.tensor(0.0)}, [2.5, 3]),
            (2, 5, {"causal": torch.tensor(True), "deterministic": numpy.int64(1)}, [2.5, 3]),
        ],
    )
    def test_which_keys_are_seen(self, function, seqlen_q, seqlen_k, options, want):
        out = function(filled(seqlen_q, 0), filled(seqlen_k, 0), ramp(seqlen_k), **options)
        assert out[0, :, 0, 0].tolist() == pytest.approx(want, abs=4e-3)

    def test_the_lse_of_a_row_that_sees_nothing_is_minus_infinity(self, function):
        lse = function(filled(5, 0), filled(2, 0), ramp(2), causal=True, return_attn_probs=True)[1]
        torch.testing.assert_close(lse[0, 0].cpu(), torch.tensor([0.0, 0, 0, 1, 2]).log())

    @pytest.mark.parametrize("scale", [0.0, -1.0])
    def test_a_scale_that_is_not_positive(self, function, scale):
        k = ramp(4) if scale == 0 else filled(4, 0)  # the default scale would tell these keys apart
        out = function(filled(4, 1), k, ramp(4), softmax_scale=scale, causal=True)
        assert out[0, :, 0, 0].tolist() == pytest.approx([1, 1.5, 2, 2.5], abs=2e-3)

    def test_autocast_leaves_halves_alone(self, function):
        q, k, v = inputs(9, 9)
        with torch.autocast(DEVICE, torch.bfloat16):
            out = function(q, k, v)
        assert out.dtype == torch.float16
        assert torch.equal(out, function(q, k, v))

    @pytest.mark.parametrize(
        ("options", "message"),
        [
            ({"window_size": 4}, "window_size must be a pair"),
            ({"window_size": (1.5, 0)}, "a side of window_size must be an int"),
            ({"window_size": torch.tensor([1.5, 0])}, "a side of window_size must be an int"),
            ({"window_size": torch.tensor([1, 2, 3])}, "window_size must be a pair"),
            ({"softmax_scale": torch.ones((), requires_grad=True)}, "scale must be a Python number"),
            ({"causal": 0.125}, "causal must be True or False"),
            ({"softcap": float("nan")}, "softcap must be finite"),
        ],
    )
    def test_bad_options(self, function, options, message):
        with pytest.raises((TypeError, ValueError), match=message):
            function(*inputs(4, 4), **options)


@pytest.mark.parametrize("function", [flash_attn_varlen_func, flash_attn_3.flash_attn_varlen_func], ids=["fa2", "fa3"])
@pytest.mark.parametrize(
    "max_seqlen", [22, 1000, torch.tensor(22), numpy.int64(22), 5], ids=["exact", "large", "tensor", "numpy", "small"]
)
def test_tokens_past_the_last_sequence_get_zeros(function, max_seqlen):
    (q, k, v), bounds = packed_inputs(40, 40), [0, 10, 32]

    def attend(q, k, v, return_lse):
        return function(q, k, v, ints(bounds), ints(bounds), max_seqlen, max_seqlen, return_attn_probs=True)[:2]

    got, _ = compare(attend, partial(one_by_one, cu_q=bounds, cu_k=bounds), q, k, v, *incoming(q, v, False))
    assert not any(got[name][32:].any() for name in ("out", "dq", "dk", "dv"))


def paged():
    """Packed inputs, and a function that scatters the keys over pages of 16 in a pool of NaN and attends to those."""
    table = ints([[5, -1, -1], [2, 7, 0], [6, 3, 99], [-1, -1, -1]])
    places = [(b, t) for b in range(4) for t in range(CU_K[b + 1] - CU_K[b])]
    slots = torch.stack([table[b, t // 16].long() * 16 + t % 16 for b, t in places])
    cu_q, cu_k = ints(CU_Q), ints(CU_K)

    def attend(q, k, v, return_lse, call=by_keyword, **named):
        k, v = (x.new_full((128, 1, 64), torch.nan).index_copy(0, slots, x).unflatten(0, (8, 16)) for x in (k, v))
        return call(
            flash_attn_varlen_func, q=q, k=k, v=v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, max_seqlen_q=31,
            max_seqlen_k=33, return_attn_probs=True, block_table=table, **named,
        )[:2]  # fmt: skip

    return attend, packed_inputs(45, 60, kv_heads=1)


@both_ways
def test_packed_queries_over_paged_keys(call):
    (attend, (q, k, v)), changes = paged(), {"softcap": 2.0, "alibi_slopes": random(4, 2).abs() / 8}
    reference = partial(one_by_one, cu_q=CU_Q, cu_k=CU_K, window=(17, 3), **changes)
    compare(partial(attend, call=call, window_size=(17, 3), **changes), reference, q, k, v, *incoming(q, v, False))


def test_what_cannot_be_honoured_or_is_wrong_raises():
    (q, k, v), bounds = inputs(4, 4), ints([0, 4])
    with pytest.raises(NotImplementedError, match=r"S_dmask.*return_lse=True"):
        flash_attn_func(q, k, v, 0.1, return_attn_probs=True)
    with pytest.raises(ValueError, match=r"qkv must have shape \(batch, seqlen, 3, heads, head_dim\)"):
        flash_attn.flash_attn_qkvpacked_func(torch.stack([k, v], 2))
    with pytest.raises(ValueError, match=r"block_table must have shape \(1, pages\)"):
        flash_attn_varlen_func(q[0], k, v, bounds, bounds, 4, 4, block_table=ints([[0], [1]]))

    q, k, v, bounds = (x.cpu() for x in (q, k, v, bounds))  # where values are checked
    with pytest.raises(ValueError, match="must name pages from 0 to 1, got 2"):
        flash_attn_varlen_func(q[0], k, v, bounds, bounds, 4, 4, block_table=ints([[2]]).cpu())
    with pytest.raises(ValueError, match="holds 4 tokens, too few for cache_seqlens 8"):
        flash_attn_varlen_func(q[0], k, v, bounds, 2 * bounds, 4, 8, block_table=ints([[0]]).cpu())


def runtime_case(kind):
    if kind == "paged":
        attend, tensors = paged()
    else:
        options = {"window_size": (17, 3), "softcap": 2.0, "alibi_slopes": random(2).abs() / 8}
        attend, _, tensors = face(by_keyword, "kv", kind == "varlen", **options)
    return attend, *tensors, torch.randn_like(tensors[0])


each_kind = pytest.mark.parametrize("kind", ["batch", "varlen", "paged"])


@each_kind
def test_torch_compile(kind):
    attend, *tensors = runtime_case(kind)
    assert_same(everything(compiled(attend), *tensors), everything(attend, *tensors))


@needs_gpu
@each_kind
def test_a_cuda_graph_replays_on_new_values(kind):
    attend, *tensors = runtime_case(kind)
    graph, got = captured(partial(everything, attend, *tensors))
    tensors[0].normal_()
    graph.replay()
    assert_same(got, everything(attend, *tensors))


@both_ways
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_bert_padding(call, dtype):
    (x,), mask = leaves(random(3, 4, 2, 5)), ints([[1, 1, 0, 0], [0, 0, 0, 0], [0, 1, 1, 1]]).to(dtype)
    tokens, indices, bounds, most, used = call(bert_padding.unpad_input, hidden_states=x, attention_mask=mask)
    assert torch.equal(tokens, x[mask.bool()])
    assert (indices.tolist(), bounds.tolist(), most, used.tolist()) == ([0, 1, 9, 10, 11], [0, 2, 2, 5], 3, [2, 0, 3])
    assert (indices.dtype, bounds.dtype, type(most), used.dtype) == (torch.int64, torch.int32, int, torch.int32)
    assert torch.equal(call(bert_padding.index_first_axis, input=x.flatten(0, 1), indices=indices), tokens)

    padded = call(bert_padding.pad_input, hidden_states=tokens, indices=indices, batch=3, seqlen=4)
    assert torch.equal(padded, x * mask[..., None, None])
    assert torch.equal(torch.autograd.grad(padded, x, x)[0], padded)

    unused = ints([[0, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]]).to(dtype)
    _, _, bounds, most, used = call(bert_padding.unpad_input, hidden_states=x, attention_mask=mask, unused_mask=unused)
    assert (bounds.tolist(), most, used.tolist()) == ([0, 4, 5, 8], 4, [2, 0, 3])
    with pytest.raises(ValueError, match=r"attention_mask must have shape \(3, 4\)"):
        bert_padding.unpad_input(x, mask.T)


def test_rows_are_put_back_and_taken_beside_a_residual():
    (x,), indices = leaves(random(4, 3)), ints([3, 1]).long()
    rows, residual = bert_padding.index_first_axis_residual(x, indices)
    assert torch.equal(rows, x[indices]) and torch.equal(residual, x)
    assert torch.autograd.grad(rows.sum() + residual.sum(), x, retain_graph=True)[0][:, 0].tolist() == [1, 2, 1, 2]
    put = bert_padding.IndexPutFirstAxis.apply(rows, indices, 4)
    assert torch.equal(put, x * ints([0, 1, 0, 1])[:, None])
    assert torch.equal(torch.autograd.grad(put, x, x)[0], put)


def test_rows_that_hold_several_sequences_are_unpadded():
    x, lengths = random(3, 5, 2), ints([[2, 1, 0, 0, 0], [0, 0, 0, 0, 0], [1, 4, 0, 0, 0]])
    tokens, indices, bounds, most = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), bounds.tolist(), most) == ([0, 1, 2, 10, 11, 12, 13, 14], [0, 2, 3, 4, 8], 4)
    assert torch.equal(tokens, x.flatten(0, 1)[indices]) and bounds.dtype == torch.int32
    with pytest.raises(ValueError, match="seqlen, 5, got 6"):
        bert_padding.unpad_input_for_concatenated_sequences(x, 2 * lengths)
