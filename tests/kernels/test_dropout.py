"""Dropout: its random bits, and their replay in the backward pass."""

import itertools
from functools import partial

import pytest
import torch
from support.backends import (
    DEVICE,
    GPU,
    PORTABLE,
    V2,
    causal_or_not,
    every_version,
    needs_gpu,
    take_turns,
    v3_needs_gpu,
)
from support.checks import check, everything, filled, inputs, leaves, next_dropout_choice
from support.features import captured
from torch.utils.checkpoint import checkpoint

import flashtrio
from flashtrio.portable.dropout import philox


def revealing():
    """With equal scores and v the identity, the output is dropout's choice."""
    zeros = filled(64, 0).expand(2, 64, 2, 64).contiguous()
    return leaves(zeros, zeros, torch.eye(64).to(zeros)[None, :, None].expand_as(zeros).contiguous())


@pytest.mark.parametrize(
    ("key", "counter", "expected"),
    [  # known answers from the Random123 library
        (0, [0, 0, 0, 0], [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
        (-1, [0xFFFFFFFF] * 4, [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]),
        (
            0x299F31D0A4093822,
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            [0x4DFCCABA, 0x190A87F0, 0xC47362BA, 0xB6B5242A],
        ),
    ],
)
def test_philox(key, counter, expected):
    assert [int(word) for word in philox(torch.tensor(key), *torch.tensor(counter))] == expected


@pytest.mark.parametrize("dropout_p", [0.001, 0.1, 0.9])
def test_the_dropped_share_is_p_and_neighbours_are_independent(dropout_p):
    dropped = ~next_dropout_choice(*inputs(512, 512)[:2], dropout_p)
    noise = 5 / dropped.numel() ** 0.5
    assert dropped.float().mean().item() == pytest.approx(dropout_p, abs=noise * dropout_p**0.5)
    for axis, step in ((0, 1), (1, 1), (2, 1), (2, 8), (3, 1), (3, 8), (3, 32)):
        both = dropped & dropped.roll(step, axis)
        assert both.float().mean().item() == pytest.approx(dropout_p**2, abs=2 * noise * dropout_p)


@pytest.mark.parametrize("dropout_p", [0.02, 0.1, 0.5])
def test_the_weights_of_a_square_are_independent(dropout_p):
    """They share one start. Every pair of them must be uncorrelated, and their count must be binomial."""
    dropped = ~next_dropout_choice(*inputs(1024, 1024)[:2], dropout_p)
    squares = dropped.unflatten(3, (-1, 16)).unflatten(2, (-1, 16)).transpose(3, 4).reshape(-1, 256).double().cpu()
    correlations = torch.corrcoef(squares.T) - torch.eye(256)
    assert correlations.abs().max() < 6.5 / len(squares) ** 0.5
    assert correlations.std() == pytest.approx(len(squares) ** -0.5, rel=0.03)
    law = torch.distributions.Binomial(256, torch.tensor(dropout_p, dtype=torch.float64))
    counts = torch.bincount(squares.sum(1).long(), minlength=257) / len(squares)
    gap = (counts - law.log_prob(torch.arange(257.0, dtype=torch.float64)).exp()).cumsum(0).abs().max()
    assert gap < 2.2 / len(squares) ** 0.5  # Kolmogorov's bound, which chance exceeds once in 10,000 times


@every_version
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_accuracy_with_a_padding_mask(version, causal, head_dim):
    v3_needs_gpu(version)
    take_turns(version, causal, head_dim // 128)
    mask = torch.arange(290, device=DEVICE) < torch.tensor([290, 261], device=DEVICE)[:, None, None, None]
    check(version, *inputs(130, 290, head_dim, kv_heads=1), causal=causal, mask=mask, dropout_p=0.2)


@every_version
def test_a_single_key_gives_q_and_k_no_gradient(version):
    got, _ = check(version, *inputs(16, 1), dropout_p=0.25)
    assert got["dq"].abs().max() < 1e-5
    assert got["dk"].abs().max() < 1e-4


@every_version
@pytest.mark.parametrize("dropout_p", [0.004, 0.5, 0.9])
def test_the_gain_reaches_every_gradient_but_that_through_the_lse(version, dropout_p):
    check(version, *inputs(40, 70, batch=1, heads=1), dropout_p=dropout_p, through_lse=True)


@pytest.mark.parametrize("version", [PORTABLE, V2])
def test_accuracy_in_float32(version):
    check(version, *inputs(40, 70, 32, torch.float32), dropout_p=0.5)


@every_version
def test_the_choice_follows_torchs_generator(version):
    def draw():
        return flashtrio.attention(*revealing(), dropout_p=0.5, version=version)

    torch.manual_seed(7)
    first, second = draw(), draw()
    torch.manual_seed(7)
    assert torch.equal(draw(), first)
    assert not torch.equal(first, second)
    assert not torch.equal(first[0], first[1])
    assert not torch.equal(first[:, :, 0], first[:, :, 1])
    assert first.unique().tolist() == [0, 1 / 32]


WAYS = {
    "eager": lambda attend: attend,
    "checkpoint": lambda attend: partial(checkpoint, attend, use_reentrant=False),
    "reentrant": lambda attend: partial(checkpoint, attend, use_reentrant=True),
    "compiled": partial(torch.compile, backend="aot_eager", fullgraph=True),
}


def assert_dv_follows(out, dout, dv):
    assert out.unique().tolist() == [0, 1 / 32]
    torch.testing.assert_close(dv, torch.einsum("bihj,bihd->bjhd", out.float(), dout.float()).half())


@every_version
@pytest.mark.parametrize("way", WAYS)
def test_the_backward_replays_the_forwards_choice(version, way):
    def attend(q, k, v):
        return flashtrio.attention(q, k, v, dropout_p=0.5, version=version)

    q, k, v = revealing()
    torch.compiler.reset()
    out = WAYS[way](attend)(q, k, v)
    dout = torch.randn_like(out)
    out.backward(dout)
    assert_dv_follows(out, dout, v.grad)


def layer(q, k, v):
    """With work on both sides of attention, which a compiler may choose to do again."""
    return flashtrio.attention(q.sin(), k.sin(), -v, dropout_p=0.5).neg()


def assert_compiled_draws_are_replayed(function):
    """Two steps of two layers each. Every one must draw anew."""
    torch.compiler.reset()
    how = {"options": {"compile_threads": 1}} if GPU else {"backend": "aot_eager"}
    compiled, outs = torch.compile(lambda q, k, values: [function(q, k, v) for v in values], fullgraph=True, **how), []
    for _ in range(2):
        (q, k, _), values = revealing(), [revealing()[2] for _ in range(2)]
        outs += compiled(q, k, values)
        dout = torch.randn_like(q)
        torch.autograd.backward(outs[-2:], [dout, dout])
        for out, v in zip(outs[-2:], values, strict=True):
            assert_dv_follows(out, dout, v.grad)
    assert not any(torch.equal(*pair) for pair in itertools.combinations(outs, 2))


@pytest.mark.parametrize(
    ("way", "settings"),
    [
        *(("eager", {"activation_memory_budget": budget}) for budget in (0.0, 0.1, 0.5)),
        ("eager", {"aggressive_recomputation": True}),
        ("checkpoint", {"activation_memory_budget": 0.5}),
    ],
    ids=str,
)
def test_a_compiler_that_recomputes_to_save_memory_keeps_the_draw(way, settings):
    from torch._functorch import config

    with config.patch(settings):
        assert_compiled_draws_are_replayed(lambda *tensors: WAYS[way](layer)(*tensors))


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="needs a later torch")
def test_a_region_that_recomputes_keeps_the_draw():
    def region(q, k, v):
        with torch.autograd.graph.region_activation_memory_budget(0.0):
            return layer(q, k, v)

    assert_compiled_draws_are_replayed(region)


@needs_gpu
@every_version
def test_each_replay_of_a_graph_draws_anew_for_both_passes(version):
    q, k, v = revealing()
    dout, outs = torch.randn_like(q), []
    graph, got = captured(
        partial(everything, partial(flashtrio.attention, dropout_p=0.5, version=version), q, k, v, dout)
    )
    for _ in range(2):
        graph.replay()
        assert_dv_follows(got["out"], dout, got["dv"])
        outs.append(got["out"].clone())
    assert not torch.equal(*outs)
