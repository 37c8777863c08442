"""The face of torch's scaled_dot_product_attention."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, needs_gpu
from support.checks import assert_within_rule, filled, leaves, next_choice_for, ramp
from support.drop_in import assert_same, both_ways, by_keyword, compiled
from support.features import captured, random

import flashtrio
from flashtrio.compat import scaled_dot_product_attention as sdpa

half = partial(random, dtype=torch.float16)


def by_definition(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, keep=1
):
    """In the inputs' dtype, with torch's own broadcasting."""
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    s = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    visible = torch.ones(s.shape[-2:], dtype=torch.bool, device=DEVICE)
    visible = visible.tril() if is_causal else visible
    if attn_mask is not None:
        s, visible = (s, visible & attn_mask) if attn_mask.dtype == torch.bool else (s + attn_mask, visible)
    blind = ~visible.any(-1, keepdim=True)
    p = s.masked_fill(~(visible | blind), -torch.inf).softmax(-1).masked_fill(blind, 0).to(value.dtype)
    return (p * keep / (1 - dropout_p)) @ value


def results(attend, dout, attn_mask=None, **tensors):
    """The output and the gradients, by the names that `assert_within_rule` knows."""
    if attn_mask is not None and attn_mask.is_floating_point():
        tensors["attn_mask"] = attn_mask
    tensors = dict(zip(tensors, leaves(*tensors.values()), strict=True))
    out = attend(**{"attn_mask": attn_mask} | tensors)
    grads = torch.autograd.grad(out, list(tensors.values()), dout.to(out.dtype))
    return {"out": out.detach()} | dict(zip(("dq", "dk", "dv", "dbias"), grads, strict=False))


def check(query, key, value, attn_mask=None, call=by_keyword, **options):
    tensors = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    wide = {name: x.double() if x is not None and x.is_floating_point() else x for name, x in tensors.items()}
    dout, keep = torch.randn_like(by_definition(**tensors, **options)), 1
    if options.get("dropout_p"):
        keep = next_choice_for(*query.shape[:3], key.shape[2], options["dropout_p"], query.device)
    got = results(partial(call, sdpa, **options), dout, **tensors)
    standard, exact = (results(partial(by_definition, keep=keep, **options), dout, **x) for x in (tensors, wide))
    for name in got:
        assert_within_rule(name, got[name], standard[name], exact[name], query)


def qkv(seqlen_q=20, seqlen_k=33, leading=((2, 4),) * 3):
    return [half(*axes, seqlen, 64) for axes, seqlen in zip(leading, (seqlen_q, seqlen_k, seqlen_k), strict=True)]


@both_ways
def test_the_defaults(call):
    check(*qkv(), call=call)


@both_ways
def test_every_option(call):
    tensors = qkv(leading=[(2, 4), (2, 2), (2, 2)])
    check(*tensors, half(4, 20, 33), call, dropout_p=0.25, is_causal=True, scale=0.2, enable_gqa=True)


@pytest.mark.parametrize(
    ("leading", "enable_gqa"),
    [
        ([(), (), ()], False),
        ([(4,), (4,), (4,)], False),
        ([(3, 2, 4)] * 3, False),
        ([(2, 4), (1, 4), (4,)], False),
        ([(2, 4), (2, 1), (2, 1)], False),
        ([(2, 1), (2, 4), ()], False),
        ([(), (3, 1, 1), (2, 4)], False),
        ([(4,), (2,), (2,)], True),
        ([(3, 2, 6), (2, 2), (3, 1, 3)], True),
        ([(2, 4), (2, 1), (2, 2)], True),
        ([(0, 4)] * 3, False),
    ],
    ids=str,
)
def test_leading_axes_broadcast(leading, enable_gqa):
    check(*qkv(leading=leading), enable_gqa=enable_gqa)


@pytest.mark.parametrize(
    ("kind", "shape"),
    [("bool", (33,)), ("bool", (2, 1, 1, 33)), ("bool", (1, 1, 1, 20, 33)), ("float", (3, 1, 4, 20, 33))],
    ids=str,
)
def test_masks_broadcast(kind, shape):
    mask = half(*shape)
    check(*qkv(leading=[(3, 2, 4)] * 3), mask > 0 if kind == "bool" else mask)


def test_rows_that_see_nothing_or_only_the_lowest_float():
    (q, k, v), mask = qkv(), half(20, 33) > 0
    mask[4:8] = False
    check(q, k, v, mask)
    assert not sdpa(q, k, v, half(20, 33).masked_fill(~mask, -torch.inf))[:, :, 4:8].any()
    lowest = torch.full((1, 8), torch.finfo(torch.float32).min, device=DEVICE)
    assert sdpa(*(x.transpose(1, 2) for x in (filled(1, 0), filled(8, 0), ramp(8))), lowest).unique().tolist() == [4.5]


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(20, 33), (33, 20), (20, 20), (1, 33), (20, 1), (20, 0), (0, 20)])
def test_causal_is_top_left_and_builds_no_mask(seqlen_q, seqlen_k):
    with mock.patch("flashtrio.compat._sdpa.attention", wraps=flashtrio.attention) as core:
        check(*qkv(seqlen_q, seqlen_k), is_causal=True)
    core.assert_called_once()
    assert core.call_args.kwargs.get("mask") is core.call_args.kwargs.get("bias") is None


@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "scale", "want"),
    [
        (2, 5, None, [1, 1.5]),
        (5, 2, None, [1, 1.5, 1.5, 1.5, 1.5]),
        (4, 4, 0.0, [1, 1.5, 2, 2.5]),
        (2, 2, -1.0, [1, 1.5]),
    ],
)
def test_which_keys_are_seen(seqlen_q, seqlen_k, scale, want):
    q, k, v = (x.transpose(1, 2) for x in (filled(seqlen_q, 0), filled(seqlen_k, 0), ramp(seqlen_k)))
    assert sdpa(q, k, v, is_causal=True, scale=scale)[0, 0, :, 0].tolist() == pytest.approx(want, abs=2e-3)


def test_it_agrees_with_torch_on_what_the_arguments_mean():
    q, k, v, bias = (random(*shape).cpu().double() for shape in [(3, 1, 4, 7, 8), (2, 2, 5, 8), (2, 2, 5, 3), (7, 5)])
    for options in (
        {"is_causal": True},
        {"attn_mask": bias},
        {"attn_mask": bias > -1, "scale": 0.3},
        {"dropout_p": 1.0},
    ):
        theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        torch.testing.assert_close(sdpa(q, k, v, enable_gqa=True, **options), theirs)


def test_a_causal_bias_is_read_as_its_rule():
    from torch.nn.attention.bias import causal_lower_right, causal_upper_left

    q, k, v = (x.transpose(1, 2) for x in (filled(2, 0), filled(5, 0), ramp(5)))
    for rule, want in ((causal_lower_right, [2.5, 3]), (causal_upper_left, [1, 1.5])):
        assert sdpa(q, k, v, rule(2, 5))[0, 0, :, 0].tolist() == pytest.approx(want, abs=2e-3)
    with pytest.raises(ValueError, match=r"CausalBias for the lengths \[2, 5\]"):
        sdpa(q, k, v, causal_lower_right(2, 4))


def test_the_output_has_querys_layout_and_nothing_is_copied():
    q, k, v = qkv()
    assert sdpa(q, k[:, :2], v[:, :2], enable_gqa=True).is_contiguous()
    for order in (lambda x: x, lambda x: x.transpose(1, 2)):
        tensors, outs = [order(order(x).contiguous()) for x in (q, k, v)], []

        def spy(*given, tensors=tensors, outs=outs, **options):
            assert [x.data_ptr() for x in given] == [x.data_ptr() for x in tensors]
            outs.append(flashtrio.attention(*given, **options))
            return outs[0]

        with mock.patch("flashtrio.compat._sdpa.attention", spy):
            out = sdpa(*tensors, is_causal=True)
        assert order(out).is_contiguous() and out.data_ptr() == outs[0].data_ptr()


@pytest.mark.parametrize("kind", ["boolean", "expanded", "float"])
def test_a_mask_made_in_inference_mode_serves_in_training(kind):
    with torch.inference_mode():
        mask = half(20, 33) if kind == "float" else half(20, 33) > 0
        mask = mask.expand(2, 4, 20, 33) if kind == "expanded" else mask
    query, key, value = qkv()
    run = partial(results, dout=torch.randn_like(query), query=query, key=key, value=value)
    got, want = (run(lambda attn_mask, x=x, **rest: sdpa(**rest, attn_mask=x)) for x in (mask, mask.clone()))
    assert_same(got, want)


def test_an_expanded_mask_is_not_spelled_out():
    mask = (half(3, 1, 1, 1, 33) > 0).expand(3, 2, 4, 20, 33)
    with mock.patch("flashtrio.compat._sdpa.attention", wraps=flashtrio.attention) as core:
        check(*qkv(leading=[(3, 2, 4)] * 3), mask)
    assert core.call_args.kwargs["mask"].shape == (6, 1, 1, 33)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": (2, 2, 33, 64), "value": (2, 2, 33, 64)}, "key's leading axes must broadcast.*enable_gqa=True"),
        ({"key": (2, 3, 33, 64), "enable_gqa": True}, "key's number of heads must divide query's 4, got 3"),
        ({"value": (2, 4, 40, 64), "is_causal": True}, "value must have key's length, 33, got 40"),
        ({"query": (64,)}, r"query must have shape \(..., seqlen, head_dim\)"),
        ({"attn_mask": (20, 20), "is_causal": True}, r"attn_mask must broadcast to .*\(2, 4, 20, 33\)"),
        ({"attn_mask": torch.ones(20, 33, dtype=torch.int64)}, "attn_mask must be bool, float16"),
        ({"dropout_p": 1.5}, "dropout_p must be between 0 and 1"),
        ({"is_causal": 0.5}, "is_causal must be True or False"),
    ],
)
def test_bad_arguments(changes, message):
    named = dict(zip(("query", "key", "value"), qkv(), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        sdpa(**named | {name: half(*x) if isinstance(x, tuple) else x for name, x in changes.items()})


def runtime_case(seqlen_q, seqlen_k, masked, batch=2):
    query, key, value = qkv(seqlen_q, seqlen_k, [(batch, 4), *[(batch, 2 if masked else 4)] * 2])
    mask = half(4, seqlen_q, seqlen_k) if masked else None
    return partial(results, dout=torch.randn_like(query), attn_mask=mask, query=query, key=key, value=value)


def causal(**tensors):
    return sdpa(**tensors, is_causal=True, enable_gqa=True)


@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_one_compiled_graph_serves_other_sizes(masked):
    attend = compiled(causal, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for seqlens, batch in (((20, 33), 3), ((22, 37), 5)):
            run = runtime_case(*(seqlens if masked else seqlens[::-1]), masked, batch)
            assert_same(run(attend), run(causal))


@needs_gpu
@pytest.mark.parametrize("masked", [False, True], ids=["plain", "masked"])
def test_a_cuda_graph_replays_on_new_values(masked):
    run = runtime_case(20, 33, masked)
    graph, got = captured(partial(run, causal))
    run.keywords["query"].normal_()
    graph.replay()
    assert_same(got, run(causal))


@pytest.mark.parametrize("options", [{}, {"is_causal": True, "scale": 0.3}, {"dropout_p": 0.5}], ids=str)
@pytest.mark.parametrize(("heads_first", "kv_heads"), [(True, 4), (False, 4), (False, 2)])
def test_the_usual_call_gets_from_its_shortcut_what_the_general_rules_give(heads_first, kv_heads, options):
    tensors = [random(2, 9, heads, dim).transpose(1, 2) for heads, dim in ((4, 16), (kv_heads, 16), (kv_heads, 8))]
    tensors = leaves(*(x.contiguous() if heads_first else x for x in tensors))

    def run():
        torch.manual_seed(1)
        out = sdpa(*tensors, enable_gqa=True, **options)
        return out.stride(), out, torch.autograd.grad(out, tensors, out)

    with mock.patch("flashtrio.compat._sdpa._leading_axes", side_effect=AssertionError("no shortcut was taken")):
        got = run()
    with mock.patch("flashtrio.compat._sdpa._needs_only_views", return_value=False):
        torch.testing.assert_close(got, run())
