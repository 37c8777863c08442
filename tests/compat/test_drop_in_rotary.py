"""flash-attn's `layers.rotary`."""

import pytest
import torch
from support.backends import DEVICE
from support.caches import angles, turned
from support.checks import leaves
from support.drop_in import compiled, ints, unchecked
from support.features import random

from flashtrio.compat.flash_attn.layers import rotary

each_pairing = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


def by_definition(x, cos, sin, interleaved=False, offsets=(0, 0)):
    rows = zip(x, offsets, strict=True)
    return torch.stack([turned(row, slice(at, at + len(row)), cos, sin, interleaved) for row, at in rows]).to(x.dtype)


def assert_alike(got, want, x):
    torch.testing.assert_close(got, want)
    seed = torch.randn_like(want)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, seed)[0] for y in (got, want)))


@each_pairing
@pytest.mark.parametrize("offsets", [0, 3, [4, 0]])
def test_values_and_gradients(interleaved, offsets):
    (x,), (cos, sin), each = leaves(random(2, 5, 3, 16).half()), angles(9, 6).values(), isinstance(offsets, list)
    got = rotary.apply_rotary_emb(x, cos, sin, interleaved, seqlen_offsets=ints(offsets).long() if each else offsets)
    assert_alike(got, by_definition(x, cos, sin, interleaved, offsets if each else [offsets] * 2), x)


@each_pairing
def test_the_plain_forms(interleaved):
    x, (cos, sin) = random(2, 5, 3, 16), angles(5, 8).values()
    want = by_definition(x, cos, sin, interleaved)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, cos, sin, interleaved), want)
    torch.testing.assert_close(rotary.apply_rotary_emb_torch(x, cos.expand(2, 5, 8), sin[None], interleaved), want)
    assert torch.equal(rotary.rotate_half(x, interleaved), by_definition(x, cos * 0, sin * 0 + 1, interleaved))


def test_packed_sequences_count_from_their_own_starts():
    x, (cos, sin) = random(9, 2, 8), angles(9, 4).values()
    got = rotary.apply_rotary_emb_func(x, cos, sin, False, False, ints([2, 1, 0]), ints([0, 3, 3, 8]), 5)
    torch.testing.assert_close(got[:8], turned(x[:8], [2, 3, 4, 0, 1, 2, 3, 4], cos, sin).float())
    assert torch.equal(got[8], x[8])


@pytest.mark.parametrize("kind", ["leaf", "result", "unbound", "compiled"])
def test_in_place_under_autograd(kind):
    (x,), (cos, sin) = leaves(random(2, 5, 3, 8)), angles(5, 4).values()
    want = by_definition(x, cos, sin)

    def rotate(x):
        given = x if kind == "leaf" else x * 1 if kind == "result" else torch.stack([x, x]).unbind()[1]
        return rotary.apply_rotary_emb(given, cos, sin, inplace=True), given

    got, given = (compiled(rotate) if kind == "compiled" else rotate)(x)
    assert torch.equal(given, got)
    assert_alike(got, want, x)


@pytest.mark.parametrize("kv_heads", [1, 2], ids=["grouped", "stacked"])
def test_queries_and_keys_turn_in_place_and_values_do_not(kv_heads):
    (x,), of_q, of_k = leaves(random(2, 5, 2 + 2 * kv_heads, 8)), angles(6, 3).values(), angles(6, 3).values()
    q, k, v = x.split([2, kv_heads, kv_heads], 2)
    want = torch.cat([by_definition(q, *of_q, True, (1, 1)), by_definition(k, *of_k, True, (1, 1)), v], 2)
    qkv = (x * 1).unflatten(2, (3, 2)) if kv_heads == 2 else x * 1
    assert rotary.apply_rotary_emb_qkv_(qkv, *of_q, *of_k, True, 1, 2) is qkv
    assert_alike(qkv.view_as(x), want, x)


@pytest.mark.parametrize("scale_base", [None, 16])
def test_the_module_gives_scores_that_depend_on_distance(scale_base):
    module = rotary.RotaryEmbedding(6, 100, scale_base=scale_base, device=DEVICE).bfloat16()
    q, kv = torch.ones(1, 7, 1, 8, device=DEVICE), torch.ones(1, 7, 2, 1, 8, device=DEVICE)
    with torch.inference_mode():
        together = module(torch.ones(1, 7, 3, 1, 8, device=DEVICE), seqlen_offset=300)
    q, kv = module(q.requires_grad_(), kv, ints([300]), 307)
    torch.testing.assert_close(torch.cat([q[:, :, None], kv], 2), together)

    shares, places = torch.arange(3, device=DEVICE) / 3, torch.arange(7, device=DEVICE)
    distance = (places[:, None] - places)[..., None]
    decay = 1 if scale_base is None else ((shares + 0.4) / 1.4) ** (distance / scale_base)
    want = (2 * decay * (distance / 100**shares).cos()).sum(2) + 2
    torch.testing.assert_close(q[0, :, 0] @ kv[0, :, 0, 0].T, want, rtol=0, atol=1e-3)
    assert not module.state_dict()


def test_what_is_wrong_is_named_or_gets_nan():
    x, (cos, sin) = random(2, 5, 3, 8), angles(6, 4).values()
    with pytest.raises(ValueError, match="cos must have 7 places"):
        rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=2)
    with pytest.raises(ValueError, match="at most 3 pairs"):
        rotary.apply_rotary_emb(x[..., :6], cos, sin)
    with pytest.raises(ValueError, match="needs max_seqlen"):
        rotary.RotaryEmbedding(8)(x, seqlen_offset=ints([0, 0]), num_heads_q=1)
    with unchecked():
        got = rotary.apply_rotary_emb(x, cos, sin, seqlen_offsets=ints([0, 2]))
    assert got.isnan().flatten(2).all(2).tolist() == [[False] * 5, [False] * 4 + [True]]
