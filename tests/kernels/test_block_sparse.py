"""Attention with a block mask."""

from functools import partial

import pytest
import torch
from support.backends import (
    DEVICE,
    GPU,
    V1,
    V2,
    V3,
    causal_or_not,
    every_version,
    needs_gpu,
    v3_needs_gpu,
)
from support.checks import check, everything, inputs, leaves, ramp

import flashtrio
from flashtrio import BlockMask
from flashtrio.api import ops
from flashtrio.api.ops import flattened
from flashtrio.params import AttentionParams, BlockLists
from flashtrio.v3.config import MASK_BLOCK


def random_blocks(seqlen_q, seqlen_k, size, leading=(), density=0.5):
    shape = (*leading, -(-seqlen_q // size), -(-seqlen_k // size))
    return BlockMask(torch.rand(shape, device=DEVICE) < density, size)


def drawn(*lines, size):
    return BlockMask(torch.tensor([[mark == "x" for mark in line] for line in lines], device=DEVICE), size)


@every_version
def test_each_query_averages_the_blocks_that_it_lists(version):
    q, block_mask = torch.zeros_like(ramp(40)), drawn("x.x", "...", ".x.", size=16)
    out, lse = flashtrio.attention(q, q, ramp(40), block_mask=block_mask, return_lse=True, version=version)
    means = [(sum(range(1, 17)) + sum(range(33, 41))) / 24, 0, 24.5]
    assert out[0, [0, 16, 39], 0, 0].tolist() == pytest.approx(means, rel=1e-3)
    assert lse[0, 0, [15, 31, 32]].exp().tolist() == pytest.approx([24, 0, 16])


@every_version
@causal_or_not
@pytest.mark.parametrize(
    ("seqlen_q", "seqlen_k", "size", "leading"),
    [(49, 65, 16, (2, 1)), (97, 33, 32, (2,)), (257, 383, 128, ()), (520, 513, 256, ())],
    ids=["by sequence", "by head", "blocks of 128", "several tiles in a block"],
)
def test_accuracy(version, causal, seqlen_q, seqlen_k, size, leading):
    v3_needs_gpu(version, unless=not causal)
    batch, heads = (2, 2) if GPU or size < 128 else (1, 1)
    q, k, v = inputs(seqlen_q, seqlen_k, batch=batch, heads=heads, kv_heads=1)
    check(version, q, k, v, block_mask=random_blocks(seqlen_q, seqlen_k, size, leading), causal=causal)


@every_version
@pytest.mark.parametrize("mask_shape", [(2, 1, 1, 100), (90, 100)], ids=["keys", "pairs"])
def test_with_every_other_option(version, mask_shape):
    v3_needs_gpu(version)
    q, k, v = inputs(90, 100, head_dim=40, heads=1)
    options = {"mask": torch.rand(mask_shape, device=DEVICE) > 0.2, "causal": True, "dropout_p": 0.2}
    check(version, q, k, v, block_mask=random_blocks(90, 100, 32, (2, 1), 0.7), through_lse=True, **options)


@every_version
def test_deterministic_gives_a_sequence_the_bits_that_it_gets_alone(version):
    v3_needs_gpu(version)
    q, k, v = inputs(100, 130, heads=1)
    block_mask, dout = random_blocks(100, 130, 64, (2, 1)), torch.randn_like(q)
    check(version, q, k, v, block_mask=block_mask, deterministic=True)
    attend = partial(flashtrio.attention, deterministic=True, version=version)
    both = everything(partial(attend, block_mask=block_mask), q, k, v, dout)
    alone = everything(partial(attend, block_mask=BlockMask(block_mask.blocks[1:], 64)), q[1:], k[1:], v[1:], dout[1:])
    assert all(torch.equal(both[name][1:], alone[name]) for name in both)


@every_version
@pytest.mark.parametrize("lines", [("..", ".."), (".x", "..")], ids=["none", "only in the future"])
def test_with_no_visible_block_all_is_zero(version, lines):
    v3_needs_gpu(version)
    got, _ = check(version, *inputs(64, 64, batch=1, heads=1), block_mask=drawn(*lines, size=32), causal=True)
    assert not any(got[name].any() for name in ("out", "dq", "dk", "dv"))


@every_version
@pytest.mark.parametrize("deterministic", [False, True])
def test_blocks_that_are_not_listed_are_never_read(version, deterministic):
    """NaN would spread through any tile that was computed and then masked."""
    v3_needs_gpu(version, unless=not deterministic)
    size = MASK_BLOCK if version == 3 else 64  # v3's tiles do not shrink with the blocks
    q, k, v = inputs(3 * size, 3 * size, batch=1, heads=1)
    dout = torch.randn_like(q)
    q[:, size : 2 * size] = dout[:, size : 2 * size] = k[:, :size] = v[:, :size] = torch.nan
    block_mask = drawn(".xx", "...", "..x", size=size)
    attend = partial(flashtrio.attention, block_mask=block_mask, deterministic=deterministic, version=version)
    got = everything(attend, q, k, v, dout)
    assert all(got[name].isfinite().all() for name in ("out", "dq", "dk", "dv"))


@every_version
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_reaches_only_the_queries_and_heads_that_list_its_block(version, poison):
    size = MASK_BLOCK if version == 3 else 32
    q, k, v = inputs(2 * size, 2 * size, batch=1, kv_heads=1)
    blocks = torch.tensor([[[1, 0], [1, 1]], [[1, 0], [1, 0]]], dtype=torch.bool, device=DEVICE)
    attend = partial(flashtrio.attention, block_mask=BlockMask(blocks, size), version=version)
    clean = everything(attend, q, k, v, q)
    v[:, size + 8] = poison
    got = everything(attend, q, k, v, q)
    assert not got["out"][:, size:, 0].isfinite().any()
    for name in ("out", "dq"):
        torch.testing.assert_close(got[name][:, :size], clean[name][:, :size])
        torch.testing.assert_close(got[name][:, :, 1], clean[name][:, :, 1])


@pytest.mark.parametrize("version", [V2, V3])
def test_the_last_block_that_a_list_can_name(version):
    v3_needs_gpu(version)
    k = torch.zeros(1, 16 * 32767, 1, 16, dtype=torch.float16, device=DEVICE)
    k[:, -16:] = 3
    block_mask = BlockMask((torch.arange(32767, device=DEVICE) == 32766)[None], 16)
    assert flashtrio.attention(k[:, :1], k, k, block_mask=block_mask, version=version).eq(3).all()


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(0, 20), (20, 0)])
def test_empty_sequences(seqlen_q, seqlen_k):
    out = flashtrio.attention(*inputs(seqlen_q, seqlen_k), block_mask=random_blocks(seqlen_q, seqlen_k, 16))
    assert out.shape == (2, seqlen_q, 2, 64)
    assert not out.any()


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2, V3])
@pytest.mark.parametrize(("head_dim", "size"), [(32, 64), (64, 128), (64, 256), (128, 128), (256, 64)])
def test_long_sequences(version, head_dim, size):
    block_mask = BlockMask.butterfly(3000, block_size=size) | BlockMask.global_blocks(3000, block_size=size)
    check(version, *inputs(3000, 3000, head_dim, torch.bfloat16), block_mask=block_mask.to(DEVICE))


@pytest.mark.parametrize("version", [V2])
def test_float32(version):
    q, k, v = inputs(40, 50, 32, torch.float32, batch=1, heads=1)
    check(version, q, k, v, block_mask=drawn("x.", "xx", size=32))


def test_torch_compile_and_opcheck():
    q, k, v = inputs(40, 40)
    block_mask, dout = drawn("x.x", "...", ".xx", size=16), torch.randn_like(q)
    attend = partial(flashtrio.attention, block_mask=block_mask, deterministic=True)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(everything(compiled, q, k, v, dout), everything(attend, q, k, v, dout))
    keys, queries, size = block_mask._lists
    arguments = *leaves(q, k, v), *flattened(AttentionParams(1.0, block_mask=BlockLists(keys, queries, size)))
    assert set(torch.library.opcheck(ops.forward, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"block_mask": torch.ones(3, 3, dtype=torch.bool)}, TypeError, "must be a flashtrio.BlockMask.*torch.Tensor"),
        ({"block_mask": (64, 40, 16)}, ValueError, r"\(2, 2, 3, 3\) for 40 queries .* got \(1, 1, 4, 3\)"),
        ({"block_mask": (40, 16, 16)}, ValueError, r"got \(1, 1, 3, 1\)"),
        ({"block_mask": (40, 40, 16, (3, 1))}, ValueError, r"got \(3, 1, 3, 3\)"),
        ({"block_mask": (40, 40, 16, (3,))}, ValueError, r"got \(1, 3, 3, 3\)"),
        ({"block_mask": BlockMask.local(40, device="meta")}, ValueError, "block_mask must be on q's device"),
        ({"block_mask": (40, 40, 16), "fp8": True}, ValueError, "fp8 takes no block_mask"),
    ],
)
@pytest.mark.parametrize("function", [flashtrio.attention, flashtrio.explain])
def test_bad_calls(function, options, error, message):
    if isinstance(options["block_mask"], tuple):
        options = options | {"block_mask": random_blocks(*options["block_mask"])}
    with pytest.raises(error, match=message):
        function(*inputs(40, 40), **options)


@pytest.mark.parametrize("function", [flashtrio.attention, flashtrio.explain])
def test_v3_refuses_one_at_its_widest_head_dims(function):
    with pytest.raises(ValueError, match="it takes no block_mask above head dim 256"):
        function(*inputs(40, 40, 264), block_mask=random_blocks(40, 40, 16), version=3)
