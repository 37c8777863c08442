"""A repeated call skips the checks and dispatch. It must never get the plan of a call that only resembles it."""

import gc
import inspect
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, every_version, featured_versions, runs_v3
from support.checks import check, check_forward, inputs, leaves
from support.features import random

import flashtrio
from flashtrio.api import dispatch, plans


def bounds(*entries):
    return torch.tensor(entries, dtype=torch.int32, device=DEVICE)


@every_version
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"dropout_p": 0.3}, {"scale": -0.2}], ids=lambda x: next(iter(x))
)
def test_a_repeated_call_is_right_on_new_tensors_without_dispatch(version, options):
    first, second = inputs(20, 30), inputs(20, 30)
    check(version, *first, **options)
    with mock.patch.object(dispatch, "select", side_effect=AssertionError("the call had no plan")):
        check(version, *second, **options)


@runs_v3
@pytest.mark.parametrize("version", [3])
def test_calls_that_differ_in_one_thing_are_each_right(version):
    storage = random(2 * 40 * 2 * 64 + 1, dtype=torch.float16)
    x, misaligned = storage[:-1].view(2, 40, 2, 64), storage[1:].view(2, 40, 2, 64)
    heads_first = storage[:-1].view(2, 2, 40, 64).transpose(1, 2)
    calls = [((x, x, x), options) for options in ({}, {"causal": True}, {"scale": 0.3}, {"scale": 0.0})]
    calls += [((x, x, x), {"window": window}) for window in ((3, 0), (0, 3), (3, None), [3, 1])]
    calls += [((x, x, x), {"softcap": 2.0}), ((x.bfloat16(),) * 3, {}), ((x, x[:, :30], x[:, :30]), {})]
    for other in (misaligned, heads_first):
        calls += [((other, x, x), {}), ((x, other, x), {}), ((x, x, other), {})]
    for tensors, options in calls * 3:
        check_forward(version, *tensors, **options)


@featured_versions
def test_the_same_shapes_with_other_sequences(version):
    q, k, v = (x[0] for x in inputs(24, 24, batch=1))
    for cut in (5, 17):
        out = flashtrio.attention_varlen(q, k, v, bounds(0, cut, 24), bounds(0, cut, 24), 24, 24, version=version)
        for part in (slice(0, cut), slice(cut, 24)):
            alone = flashtrio.attention(q[None, part], k[None, part], v[None, part], version=version)
            torch.testing.assert_close(out[part], alone[0], rtol=2e-3, atol=2e-3)
    assert sum(plan.params.varlen is not None for plan in plans.PLANS.values()) == 0


@pytest.mark.parametrize("varlen", [False, True])
def test_no_option_is_left_out_of_the_key(varlen):
    """Whatever the option, one that is wrong is refused although the call without it has a plan."""
    x, cu_seqlens = random(8, 2, 64), bounds(0, 8)
    attend = partial(flashtrio.attention, x[None], x[None], x[None])
    if varlen:
        attend = partial(flashtrio.attention_varlen, x, x, x, cu_seqlens, cu_seqlens, 8, 8)
    attend()
    for name in inspect.signature(attend).parameters:
        with pytest.raises((TypeError, ValueError), match=name):
            attend(**{name: "wrong"})


def test_torchs_modes_get_plans_of_their_own():
    attend = partial(flashtrio.attention, *leaves(*inputs(8, 8)))
    with mock.patch.object(dispatch, "forward", wraps=dispatch.forward) as forward:
        with torch.no_grad():
            attend()
        attend()
        torch.use_deterministic_algorithms(True)
        try:
            attend()
        finally:
            torch.use_deterministic_algorithms(False)
    seen = [(call.args[3].saves_low_bits, call.args[3].deterministic) for call in forward.call_args_list]
    assert seen == [(False, False), (True, False), (True, True)]


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("causal", True, 1), ("return_lse", False, 0), ("fp8", False, 0), ("scale", 1, True), ("dropout_p", 0, False),
        ("window", (1, 0), (True, 0)), ("window", (1, 0), (1.0, 0)), ("window", None, ()), ("scale", None, [1]),
    ],
)  # fmt: skip
def test_a_bad_option_is_refused_after_a_good_one_that_equals_it(name, good, bad):
    attend = partial(flashtrio.attention, *inputs(8, 8))
    attend(**{name: good})
    with pytest.raises(TypeError, match=name):
        attend(**{name: bad})


def test_a_bad_tensor_is_refused_after_a_good_one():
    x, cu_seqlens = random(8, 2, 64), bounds(0, 8)
    flashtrio.attention_varlen(x, x, x, cu_seqlens, cu_seqlens, 8, 8)
    with pytest.raises(TypeError, match="v must have q's dtype"):
        flashtrio.attention_varlen(x, x, x.double(), cu_seqlens, cu_seqlens, 8, 8)
    for bad in (cu_seqlens.long(), None, [0, 8]):
        with pytest.raises(TypeError, match="cu_seqlens_k must be"):
            flashtrio.attention_varlen(x, x, x, cu_seqlens, bad, 8, 8)


@featured_versions
def test_a_plan_keeps_no_tensor_alive(version):
    x, cu_seqlens = random(24, 2, 64, dtype=torch.float16), bounds(0, 9, 24)
    out = flashtrio.attention_varlen(x, x, x, cu_seqlens, cu_seqlens, 24, 24, version=version)
    alive = [weakref.ref(tensor) for tensor in (x, cu_seqlens, out)]
    del x, cu_seqlens, out
    gc.collect()
    assert len(plans.PLANS) == 1
    assert [ref() for ref in alive] == [None] * 3


def test_a_plan_takes_each_calls_own_mask_and_keeps_none():
    tensors = inputs(8, 12)
    for shape in ((12,), (2, 1, 1, 12), (2, 1, 8, 12)):
        check(None, *tensors, mask=random(*shape) > 0)
        mask = random(*shape) > 0
        with mock.patch.object(dispatch, "select", side_effect=AssertionError("the call had no plan")):
            check(None, *tensors, mask=mask)
    alive = weakref.ref(mask)
    assert all(plan.params.mask is None for plan in plans.PLANS.values())
    with pytest.raises(TypeError, match="mask must be"):
        flashtrio.attention(*tensors, mask=mask.float())
    with pytest.raises(ValueError, match="mask must broadcast"):
        flashtrio.attention(*tensors, mask=mask[..., :5])
    del mask
    gc.collect()
    assert alive() is None


def test_a_recognised_call_gets_the_key_that_it_would_have_had():
    q, k, v = inputs(8, 8)
    misaligned = k.new_empty(2 * k.numel())[1:].as_strided(k.shape, k.stride())
    keys = k, k.clone(), misaligned, k.bfloat16(), k.detach().requires_grad_(), k._neg_view(), k.reshape(2, 2, 8, 64)

    def all_keys():
        with torch.no_grad():
            without_grad = [plans.key_of((q, x, v), (), None, ()) for x in keys]
        return without_grad + [plans.key_of((q, x, v), (), None, ()) for x in keys]

    wanted = all_keys()
    for x in keys[:5]:
        plans.KEYS.clear()
        plans.PLANS[plans.key_of((q, x, v), (), None, ())] = "a plan"
        plans.key_of((q, x, v), (), None, ())
        assert len(plans.KEYS) == 1
        assert all_keys() == wanted


def test_plans_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(plans, "PLANS_KEPT", 4)
    for seqlen in range(1, 11):
        flashtrio.attention(*inputs(1, seqlen), version="portable")
    assert 0 < len(plans.PLANS) <= 4


@runs_v3
def test_tensor_maps_do_not_pile_up(hopper):
    from flashtrio.v3.arguments import TensorMaps
    from flashtrio.v3.geometry import new_layout
    from flashtrio.v3.launches import ADDRESSES_KEPT

    torch.zeros(1, device=DEVICE)  # The driver needs a context.
    maps = TensorMaps(new_layout((1, 128, 2, 64)), 64)
    encoded = {maps[2**40 + 512 * index] for index in range(ADDRESSES_KEPT + 10)}
    assert len(encoded) == ADDRESSES_KEPT + 10
    assert len(maps) <= ADDRESSES_KEPT


@runs_v3
def test_remembered_arguments_follow_the_addresses_and_the_scale(hopper):
    """Results that are freed at once leave their addresses to the next call."""
    first, second = inputs(20, 30), inputs(20, 30)
    calls = [(first, {}), (second, {}), (first, {"scale": 0.3}), (first, {"softcap": 1.0}), (first, {"softcap": 2.0})]
    for tensors, options in calls * 3:
        check_forward(3, *tensors, **options)
