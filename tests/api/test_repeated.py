"""A repeated training call has a prepared backward, and may take heads-first tensors. It must give the same bits."""

import contextlib
import gc
import weakref
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, runs_v3
from support.checks import leaves
from support.features import random
from support.plans import forget_plans
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import flashtrio
from flashtrio.api import dispatch, repeated
from flashtrio.compat import scaled_dot_product_attention

pytestmark = [runs_v3, pytest.mark.usefixtures("hopper")]
KINDS = ["dense", "window", "mask", "varlen"]


def tensors():
    """So few keys fit one block, so dQ's bits do not depend on the order of any sum."""
    return leaves(*(random(2, 24, heads, 64, dtype=torch.bfloat16) for heads in (2, 1, 1)))


def others_of(kind):
    if kind == "varlen":
        return (torch.tensor([0, int(torch.randint(1, 24, ())), 24, 48], dtype=torch.int32, device=DEVICE),) * 2
    return (random(2, 1, 1, 24) > -1,) if kind == "mask" else ()


def public(kind, others, q, k, v):
    if kind == "varlen":
        out = flashtrio.attention_varlen(*(x.flatten(0, 1) for x in (q, k, v)), *others, 24, 24, causal=True)
        return out.view(q.shape)
    mask, window = others[0] if others else None, (3, 2) if kind == "window" else None
    return flashtrio.attention(q, k, v, causal=window is None, window=window, mask=mask)


def heads_first(kind, others, *qkv):
    q, k, v = (x.transpose(1, 2) for x in qkv)
    options = (kind != "window", None, None, 0.0, False, False, False, None, *(24, 24) * (kind == "varlen"))
    plan = repeated.heads_first_plan(q, k, v, others, (3, 2) if kind == "window" else None, options)
    return repeated.run(plan, q, k, v, others, heads_first=True)


def results(attend, qkv, dout):
    out = attend(*qkv)
    return out, *torch.autograd.grad(out, qkv, dout)


def of_a_first_call(attend, qkv, dout):
    with mock.patch.object(repeated.plans, "PLANS", {}):
        return results(attend, qkv, dout)


def assert_same(got, want):
    assert [torch.equal(a, b) for a, b in zip(got, want, strict=True)] == [True] * len(want)


def warm(way, kind):
    public(kind, others_of(kind), *tensors())
    results(partial(way, kind, others_of(kind)), tensors(), random(2, 24, 2, 64, dtype=torch.bfloat16))


@pytest.mark.parametrize("way", [public, heads_first])
@pytest.mark.parametrize("kind", KINDS)
def test_a_repeated_step_skips_dispatch_and_gives_the_same_bits(kind, way):
    warm(way, kind)
    qkv, others, dout = tensors(), others_of(kind), random(2, 24, 2, 64, dtype=torch.bfloat16)
    want = of_a_first_call(partial(public, kind, others), qkv, dout)
    refuse = mock.Mock(side_effect=AssertionError("the pass was not prepared"))
    with mock.patch.multiple(dispatch, forward=refuse, start_backward=refuse):
        for _ in range(3):  # The later ones may find their launches by their addresses.
            assert_same(results(partial(way, kind, others), qkv, dout), want)


@pytest.mark.parametrize("retains", [False, True])
def test_the_saved_tensors_are_freed_before_dq_is_allocated_unless_the_graph_is_retained(retains):
    from flashtrio.v3.backward.launch import Launch

    qkv, saved, alive = leaves(*(random(1, 200, 1, 64, dtype=torch.bfloat16) for _ in "qkv")), [], []
    finish = Launch._finish_dq

    def pack(x):
        saved.append(weakref.ref(copy := x.detach().clone()))
        return copy

    def counting(*arguments):
        alive.append(sum(each() is not None for each in saved))
        return finish(*arguments)

    with mock.patch.object(Launch, "_finish_dq", counting):
        for _ in range(3):  # The first call makes a plan, the second prepares its backward, and the third finds that.
            saved.clear()
            with saved_tensors_hooks(pack, lambda x: x):
                out = flashtrio.attention(*qkv, deterministic=True, version=3)
            first = torch.autograd.grad(out, qkv, out.detach(), retain_graph=retains)
            assert alive[-1] == len(saved) * retains
            if retains:
                assert_same(torch.autograd.grad(out, qkv, out.detach()), first)


def misaligned(x):
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x) if x.dtype == torch.bfloat16 else x


CHANGES = {
    "copied": lambda: saved_tensors_hooks(lambda x: x.clone(memory_format=torch.contiguous_format), lambda x: x),
    "transposed": lambda: saved_tensors_hooks(lambda x: x.mT.contiguous().mT if x.ndim > 1 else x, lambda x: x),
    "misaligned": lambda: saved_tensors_hooks(misaligned, lambda x: x),
    "autocast": lambda: torch.autocast(DEVICE, torch.bfloat16),
    "expanded dO": contextlib.nullcontext,
    "misaligned dO": contextlib.nullcontext,
    "checkpoint": contextlib.nullcontext,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("kind", "way"), [("dense", public), ("mask", heads_first), ("varlen", heads_first)])
def test_a_prepared_backward_notices_other_tensors(kind, way, change):
    warm(way, kind)
    qkv, others, dout = tensors(), others_of(kind), random(2, 24, 2, 64, dtype=torch.bfloat16)
    dout = {"expanded dO": dout[:1].expand(dout.shape), "misaligned dO": misaligned(dout)}.get(change, dout)
    want, attend = of_a_first_call(partial(public, kind, others), qkv, dout), partial(way, kind, others)
    changed = partial(checkpoint, attend, use_reentrant=False) if change == "checkpoint" else attend
    for _ in range(2):
        with CHANGES[change]():
            assert_same(results(changed, qkv, dout), want)
    assert_same(results(attend, qkv, dout), want)


@pytest.mark.parametrize(("kind", "way"), [("dense", public), ("varlen", heads_first)])
def test_a_repeated_call_has_a_second_derivative(kind, way):
    def penalised(attend):
        gradients = torch.autograd.grad(attend(*qkv), qkv, dout, create_graph=True)
        return torch.autograd.grad(sum(x.float().square().sum() for x in gradients), qkv)

    qkv, others, dout = tensors(), others_of(kind), random(2, 24, 2, 64, dtype=torch.bfloat16)
    want = penalised(partial(public, kind, others))
    warm(way, kind)
    assert_same(penalised(partial(way, kind, others)), want)


def test_determinism_that_is_switched_on_after_the_forward_is_honoured():
    warm(public, "dense")
    out = public("dense", (), *tensors())
    with mock.patch.object(dispatch, "_gradients", wraps=dispatch._gradients) as backward:
        torch.use_deterministic_algorithms(True)
        try:
            out.backward(torch.ones_like(out))
        finally:
            torch.use_deterministic_algorithms(False)
    assert backward.call_args.args[-1].deterministic


def test_a_mask_is_saved_as_any_tensor_is():
    warm(heads_first, "mask")
    (mask,), qkv = others_of("mask"), tensors()
    out = heads_first("mask", (mask,), *qkv)
    mask.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()

    out = heads_first("mask", (mask,), *qkv)
    out.backward(torch.ones_like(out))
    alive = weakref.ref(mask)
    del mask
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("kind", ["mask", "varlen"])
def test_remembered_launches_follow_the_values_and_addresses_of_masks_and_bounds(kind):
    warm(public, kind)
    qkv, dout, reused = tensors(), random(2, 24, 2, 64, dtype=torch.bfloat16), others_of(kind)
    cases = [others_of(kind) for _ in range(3)]
    wants = [of_a_first_call(partial(public, kind, others), qkv, dout) for others in cases]
    for others, want in list(zip(cases, wants, strict=True)) * 2:
        assert_same(results(partial(public, kind, others), qkv, dout), want)
        reused[0].copy_(others[0])
        assert_same(results(partial(public, kind, reused), qkv, dout), want)


def test_sdpa_makes_no_views_of_its_inputs():
    q, k, v = (x.transpose(1, 2) for x in tensors())
    attend, dout = partial(scaled_dot_product_attention, enable_gqa=True), random(2, 2, 24, 64, dtype=torch.bfloat16)
    want = results(attend, (q, k, v), dout)
    for _ in range(2):
        assert_same(got := results(attend, (q, k, v), dout), want)
    assert got[0].stride() == want[0].stride()
    assert [node for node, _ in got[0].grad_fn.next_functions[0][0].next_functions] == [x.grad_fn for x in (q, k, v)]


@pytest.mark.parametrize("batch", ["plain", "right", "left", "packed"])
def test_later_layers_of_a_model_train_to_the_same_bits_without_a_call(batch):
    transformers = pytest.importorskip("transformers")
    from flashtrio.compat.transformers import _layer, register

    register()
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=5, num_attention_heads=2,
        num_key_value_heads=1, head_dim=64, use_cache=False, attn_implementation="trio",
    )  # fmt: skip
    model, ids = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16), torch.randint(32, (2, 12)).to(DEVICE)
    model.model.layers[2].self_attn.scaling = 3.0  # This layer must not repeat the one before.
    tokens, lengths = torch.arange(12, device=DEVICE), torch.tensor([[12], [7]], device=DEVICE)
    given = {
        "plain": {}, "right": {"attention_mask": tokens < lengths}, "left": {"attention_mask": tokens >= 12 - lengths},
        "packed": {"position_ids": tokens % lengths},
    }[batch]  # fmt: skip
    weights = [x for layer in model.model.layers for x in layer.self_attn.parameters()]

    def step():
        with mock.patch.object(_layer, "_read_mask", wraps=_layer._read_mask) as calls:
            loss = model(ids, labels=ids, **given).loss
        return (loss, *torch.autograd.grad(loss, weights)), calls.call_count

    with mock.patch.object(repeated, "heads_first_plan", return_value=None):
        want, many = step()
    forget_plans()
    assert_same(step()[0], want)
    got, few = step()
    assert_same(got, want)
    assert (few, many) == (3, 5)
