"""torch.func and autocast."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, PORTABLE, V3, every_version, featured_versions, kernels_need_gpu
from support.checks import everything, inputs, leaves
from support.features import batch_or_packed, random, with_everything
from torch.func import grad, jacrev, vmap

import flashtrio
from flashtrio.api import dispatch
from flashtrio.reference import exact_attention


def loss(q, k, v, **options):
    out, lse = flashtrio.attention(q, k, v, return_lse=True, deterministic=True, **options)
    return out.float().square().sum() + lse.sum()


def by_autograd(function, *tensors):
    tensors = leaves(*tensors)
    return torch.autograd.grad(function(*tensors), tensors)


@every_version
def test_grad(version):
    q, k, v = inputs(5, 7, kv_heads=1)
    f = partial(loss, causal=True, version=version)
    torch.testing.assert_close(grad(f, (0, 1, 2))(q, k, v), by_autograd(f, q, k, v), rtol=0, atol=0)


@every_version
def test_gradients_for_each_sample(version):
    q, k, v = inputs(5, 7, heads=1)
    f, many = partial(loss, version=version), torch.stack([q, -q, q / 2], 2)
    expected = zip(*(by_autograd(f, x, k, v) for x in many.unbind(2)), strict=True)
    got = vmap(grad(f, (0, 1, 2)), (2, None, None))(many, k, v)
    torch.testing.assert_close(got, tuple(map(torch.stack, expected)))


@featured_versions
@batch_or_packed
def test_gradients_for_each_sample_with_every_option(version, packed):
    kernels_need_gpu(version)
    attend, (q, k, v), trained = with_everything(version, packed)

    def f(q, k, v, *rest):
        out, lse = attend(q, k, v, return_lse=True, **dict(zip(trained, rest, strict=True)))
        return out.float().square().sum() + lse.sum()

    many, shared = torch.stack([q, -q]), (k, v, *trained.values())
    expected = [by_autograd(f, x, *shared) for x in many]
    gradients = grad(f, tuple(range(1 + len(shared))))
    assert_close = partial(torch.testing.assert_close, rtol=2e-3, atol=1e-3)
    assert_close(gradients(q, *shared), expected[0])
    got = vmap(gradients, (0, *[None] * len(shared)))(many, *shared)
    assert_close(got, tuple(map(torch.stack, zip(*expected, strict=True))))


@pytest.mark.parametrize(
    ("name", "shape"), [("alibi_slopes", (2,)), ("alibi_slopes", (2, 2)), ("bias", (5, 7)), ("sinks", (2,))], ids=str
)
@pytest.mark.parametrize("axis", [None, 0], ids=["shared", "own"])
def test_vmap_over_an_option(name, shape, axis):
    q, k, v = inputs(5, 7, 8, torch.float64)
    many, options = torch.stack([q, -q, q / 2]), random(3, *shape)

    def attend(function, q, option):
        return function(q, k, v, window=(3, 1), **{name: option})

    got = vmap(partial(attend, flashtrio.attention), (0, axis))(many, options[0] if axis is None else options)
    expected = [attend(exact_attention, x, options[0 if axis is None else i]) for i, x in enumerate(many)]
    torch.testing.assert_close(got, torch.stack(expected))


def test_vmap_over_cu_seqlens():
    q, k, v = (x[0] for x in inputs(6, 6, 8, torch.float64))
    many = torch.tensor([[0, 2, 6], [0, 5, 5]], dtype=torch.int32, device=DEVICE)

    def attend(cu_seqlens):
        return flashtrio.attention_varlen(q, k, v, cu_seqlens, cu_seqlens, 6, 6)

    assert torch.equal(vmap(attend)(many), torch.stack([attend(x) for x in many]))


@every_version
def test_batched_gradients(version):
    q, k, v = inputs(4, 4)
    (q,), many = leaves(q), torch.stack([q, -q])
    backward = partial(torch.autograd.grad, flashtrio.attention(q, k, v, version=version), q, retain_graph=True)
    got = backward(many, is_grads_batched=True)[0]
    torch.testing.assert_close(got, torch.stack([backward(x)[0] for x in many]))


@pytest.mark.parametrize("mask_batch", [1, 2])
@pytest.mark.parametrize("mask_axis", [None, 0])
def test_vmap_is_one_launch_that_autograd_can_follow(mask_batch, mask_axis):
    q, k, v = inputs(20, 20, 8, torch.float64)
    masks = torch.rand(3, mask_batch, 1, 1, 20, device=DEVICE) > 0.3
    blocks = flashtrio.BlockMask(torch.rand(mask_batch, 1, 2, 2, device=DEVICE) > 0.3, 16)
    (many,) = leaves(torch.stack([q, -q, q / 2]))

    def attend(q, mask):
        return flashtrio.attention(q, k, v, mask=mask, block_mask=blocks)

    expected = torch.stack([attend(x, masks[0 if mask_axis is None else i]) for i, x in enumerate(many)])
    with mock.patch.object(dispatch, "launcher", wraps=dispatch.launcher) as launcher:
        got = vmap(attend, (0, mask_axis))(many, masks[0] if mask_axis is None else masks)
    assert launcher.call_count == 1
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), many) for out in (got, expected)))


def test_vmap_compiles_and_functionalize_works():
    q, k, v = inputs(4, 4)
    attend, many = partial(flashtrio.attention, k=k, v=v), torch.stack([q, -q])
    torch.compiler.reset()
    compiled = torch.compile(vmap(lambda q: attend(q)), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(many), vmap(attend)(many))
    assert torch.equal(torch.func.functionalize(attend)(q), attend(q))


def test_vmap_over_nothing():
    q, k, v = inputs(4, 4)
    assert vmap(partial(flashtrio.attention, k=k, v=v))(q.expand(0, *q.shape)).shape == (0, *q.shape)


@pytest.mark.parametrize("randomness", ["same", "different"])
def test_dropout_follows_vmaps_randomness_in_both_passes(randomness):
    """With V the identity, the output shows the weights, and dV is their sum over the queries."""
    q = torch.zeros(1, 32, 1, 32, dtype=torch.float64, device=DEVICE)
    v = torch.eye(32, dtype=q.dtype, device=DEVICE)[None, :, None]

    def total(v):
        out = flashtrio.attention(q, q, v, dropout_p=0.5)
        return out.sum(), out

    dv, out = vmap(grad(total, has_aux=True), randomness=randomness)(torch.stack([v, v]))
    assert torch.equal(out[0], out[1]) == (randomness == "same")
    torch.testing.assert_close(dv[:, 0, :, 0, 0], out[:, 0, :, 0].sum(1))


def test_the_jacobian():
    q, k, v = inputs(3, 4, 2, torch.float64)
    torch.testing.assert_close(*(jacrev(f, (0, 1, 2))(q, k, v) for f in (flashtrio.attention, exact_attention)))


@pytest.mark.parametrize("version", [PORTABLE, V3])
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_autocast_casts_the_inputs_and_nothing_inside(version, compiled):
    """As after a rotary embedding, q and k are wider than v."""
    q, k, v = inputs(40, 40, dtype=torch.float32, heads=1)
    attend = plain = partial(flashtrio.attention, deterministic=True, version=version)
    narrow = [x.bfloat16() for x in (q, k, v)]
    if compiled:
        torch.compiler.reset()
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True)
    got = everything(torch.autocast(DEVICE, torch.bfloat16)(partial(attend)), q, k, narrow[2], narrow[0])
    expected = everything(plain, *narrow, narrow[0])
    assert [got[name].dtype for name in ("out", "dq", "dv")] == [torch.bfloat16, torch.float32, torch.bfloat16]
    torch.testing.assert_close(got, expected, rtol=0, atol=0, check_dtype=False)


@featured_versions
@batch_or_packed
def test_autocast_does_not_narrow_a_bias_sinks_or_slopes(version, packed):
    kernels_need_gpu(version)
    attend, tensors, trained = with_everything(version, packed)
    under_autocast = torch.autocast(DEVICE, torch.float16)(attend)
    got = everything(under_autocast, *(x.float() for x in tensors), tensors[0], **trained)
    expected = everything(attend, *tensors, tensors[0], **trained)
    assert [got[name].dtype for name in ("out", "dq", "dsinks")] == [torch.float16, torch.float32, torch.float32]
    assert torch.equal(got["lse"], expected["lse"])
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-3, check_dtype=False)


def test_autocast_leaves_float64_alone_and_explain_follows_it():
    q, k, v = inputs(4, 4, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert flashtrio.attention(q.double(), k.double(), v.double()).dtype == torch.float64
        text = flashtrio.explain(q, k, v.half())
        with pytest.raises(TypeError, match=r"q must be a torch\.Tensor"):
            flashtrio.attention(None, k, v)
    assert text == flashtrio.explain(q.bfloat16(), k.bfloat16(), v.bfloat16())
