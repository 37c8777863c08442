"""Small ragged cases that reach every kernel, for `make sanitize` to run under compute-sanitizer."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, V1, V2, V3, causal_or_not, needs_gpu, needs_hopper
from support.batches import Batch
from support.checks import everything
from support.fp8 import E4M3, both_kinds, normal, relative_error
from support.v3_tiles import backward_with, forward_choices, forward_with, late_but_for_one_group, rings
from support.varlen import varlen

import flashtrio
from flashtrio.v3.backward.config import LONG_128
from flashtrio.v3.config import HEAD_DIMS

pytestmark = needs_gpu


def on_device(options):
    return {name: value.to(DEVICE) if hasattr(value, "to") else value for name, value in options.items()}


def with_mods(q, k, v, table, codes, **options):
    """Both mods index their tensors far beyond either end."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + table[h, q_idx - kv_idx] * torch.cos(score / 4)

    def mask_mod(b, h, q_idx, kv_idx):
        return codes[3 * q_idx - 200] + codes[kv_idx - 150] != 2

    return flashtrio.attention(q, k, v, score_mod=score_mod, mask_mod=mask_mod, **options)


def run(
    version, head_dim, lengths=(200, 300), heads=(2, 1), dtype=torch.bfloat16, function=flashtrio.attention, **options
):
    """Tensors end where their allocations do, so that a stray access shows. The CPU gives the expected values."""
    (q, dout), (k, v) = (torch.randn(2, 1, *sizes, head_dim).to(dtype) for sizes in zip(lengths, heads, strict=True))
    tensors = q, k, v, dout, torch.randn(1, heads[0], lengths[0])
    trained = {name: options.pop(name) for name in ("bias", "sinks", "table") if name in options}
    attend = partial(function, version=version, **on_device(options))
    got = everything(attend, *(x.to(DEVICE) for x in tensors), **on_device(trained))
    del got["lse"]
    assert all(x.cpu().isfinite().all() for x in got.values())
    if "dropout_p" not in options:
        expected = everything(partial(function, version="portable", **options), *tensors, **trained)
        for name, x in got.items():
            assert (x.cpu() - expected[name]).float().norm() < 0.01 * expected[name].float().norm(), name


@pytest.mark.parametrize("version", [V1, V2])
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_dense(version, causal, head_dim):
    run(version, head_dim, causal=causal)


@pytest.mark.parametrize("version", [V1, V2])
@pytest.mark.parametrize("mask_shape", [(300,), (200, 300)], ids=["keys", "pairs"])
def test_mask_and_dropout_by_pointer(version, mask_shape):
    run(version, 59, causal=True, mask=torch.rand(mask_shape) > 0.2, dropout_p=0.1)


@pytest.mark.parametrize("version", [V1, V2])
@pytest.mark.parametrize(("size", "lengths"), [(16, (240, 250)), (128, (256, 300))])
def test_block_sparse(version, size, lengths):
    """15 blocks fill a line of the lists to its last entry."""
    blocks = torch.rand([-(-length // size) for length in lengths]) < 0.7
    run(version, 64, lengths, causal=True, deterministic=size == 16, block_mask=flashtrio.BlockMask(blocks, size))


@pytest.mark.parametrize("version", [V2])
def test_float32(version):
    run(version, 40, (50, 70), dtype=torch.float32)


@pytest.mark.parametrize("version", [V2])
@pytest.mark.parametrize(("head_dim", "shape"), [(128, (2, 200, 304)), (59, (200, 304)), (512, (304,))])
def test_bias(version, head_dim, shape):
    run(version, head_dim, (200, 304), window=(90, 9), bias=torch.randn(shape).bfloat16(), deterministic=head_dim == 59)


@pytest.mark.parametrize("version", [V2, V3])
def test_mods_with_a_trained_table_and_wrong_indices(two_sms, version):
    run(version, 64, (140, 150), function=with_mods, table=torch.randn(2, 41), codes=torch.randint(3, (100,)))


@pytest.mark.parametrize("version", [V2, V3])
@pytest.mark.parametrize(
    ("head_dim", "value_dim", "deterministic"),
    [(72, 40, True), (192, 128, False), (256, 256, False), (264, 512, False)],
)
def test_wrong_bounds_with_every_feature(two_sms, version, head_dim, value_dim, deterministic):
    """They fall, and pass both ends. The result is that of the clamped ones."""
    shapes = (150, 2, head_dim), (170, 1, head_dim), (170, 1, value_dim), (150, 2, value_dim)
    tensors, sinks = [torch.randn(shape).bfloat16().to(DEVICE) for shape in shapes], torch.randn(2).to(DEVICE)
    options = {"window": (70, 20), "softcap": 3.0, "alibi_slopes": torch.rand(4, 2).to(DEVICE) / 8, "dropout_p": 0.2}

    def results(cu_q, cu_k):
        torch.manual_seed(0)
        attend = varlen(cu_q, cu_k, 170, 170, deterministic=deterministic, version=version, **options)
        return {name: x.cpu() for name, x in everything(attend, *tensors, sinks=sinks).items()}

    wrong = results([-(2**31), 140, 7, 145, 2**31 - 1], [5, 135, 160, 1, 9999])
    torch.testing.assert_close(wrong, results([0, 140, 140, 145, 150], [5, 135, 160, 160, 170]), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("version", [V2])
@pytest.mark.parametrize(
    ("page_size", "pages", "head_dim", "padded"),
    [(24, 25, 40, True), (70, 1, 40, True), (16, 37, 128, False), (70, 1, 64, True)],
    ids=["split", "whole", "streamed and split", "streamed"],
)
def test_a_cache_with_wrong_lengths_and_pages(version, page_size, pages, head_dim, padded):
    """The first sequence fills the last page to its end. The others overflow, or name pages that do not exist."""
    capacity, table = page_size * pages, torch.arange(pages).repeat(5, 1)
    table[3, -1], table[4, -1] = pages, -1
    lengths = torch.tensor([capacity - 3, capacity, -1, capacity - 3, capacity - 3])
    given = {name: torch.randn(5, 3, heads, head_dim).bfloat16() for name, heads in (("q", 6), ("k", 2), ("v", 2))}
    given |= {name: torch.randn(pages, page_size, 2, head_dim).bfloat16() for name in ("k_cache", "v_cache")}
    given |= {name: torch.rand(capacity, 12) for name in ("rotary_cos", "rotary_sin")}
    given |= {"cache_seqlens": lengths.int(), "page_table": table.int()}
    given |= {"cache_starts": torch.arange(5).int()} if padded else {}
    out = flashtrio.attention_with_kvcache(**on_device(given), causal=True, version=version).cpu()
    first = {name: x[:1] for name, x in given.items() if not name.endswith(("_cache", "_cos", "_sin"))}
    expected = flashtrio.attention_with_kvcache(**given | first, causal=True)
    assert relative_error(out[:1], expected.double()) < 0.01
    assert out[1:].isnan().all()


@needs_hopper
def test_v2s_study():
    from flashtrio.v2.ablation import loops, warps
    from flashtrio.v2.ablation.config import HOPPER

    def on_gpu(*shape):
        return torch.randn(shape).bfloat16().to(DEVICE)

    for (_, head_dim), tiles in HOPPER.items():
        q, k, v = (on_gpu(1, 2 * rows, 2, head_dim) for rows in (tiles.block_q, tiles.block_k, tiles.block_k))
        expected = flashtrio.attention(*(x.cpu().double() for x in (q, k, v)))
        assert relative_error(warps.forward(q, k, v, tiles), expected) < 0.01
    x = on_gpu(1, 128, 2, 64)
    out, _ = loops.forward(x, x, x, late=False, parallel=False)
    assert relative_error(out, flashtrio.attention(*[x.cpu().double()] * 3)) < 0.01
    a, b = on_gpu(4, 64, 16), on_gpu(4, 32, 16)
    assert relative_error(warps.repeated_product(a, b, 3), 3 * a.cpu().double() @ b.cpu().double().mT) < 0.01


@needs_hopper
@causal_or_not
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_v3_with_each_tile_and_several_jobs_for_a_block(two_sms, causal, head_dim):
    """Head dims and masks take turns at being deterministic."""
    deterministic = (HEAD_DIMS.index(head_dim) + causal) % 2 == 1
    for tiles in forward_choices(head_dim, causal):
        with forward_with(tiles):
            run(3, head_dim, (140, 150), (3, 3), causal=causal, deterministic=deterministic)


@needs_hopper
@pytest.mark.parametrize(("head_dim", "deterministic"), [(64, True), (256, False)])
@pytest.mark.parametrize("heads", [(6, 3), (2, 1)], ids=["whole", "cut up"])
def test_v3_with_grouped_heads(two_sms, head_dim, deterministic, heads):
    """With one head of keys there are too few jobs for two SMs, and its group is cut up."""
    run(3, head_dim, (20, 150), heads, causal=True, deterministic=deterministic)


@needs_hopper
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (80, True), (192, False), (256, True)])
def test_v3_with_a_ring_of_sums_and_a_late_preprocess(two_sms, head_dim, causal):
    with rings() as made, late_but_for_one_group():
        run(3, head_dim, (20, 130), (32, 32), causal=causal)
    assert made[0] is not None


@needs_hopper
@pytest.mark.parametrize(("head_dim", "lengths"), [(24, (17, 2050)), (72, (1100, 30))], ids=["few queries", "few keys"])
def test_v3_on_lopsided_calls(head_dim, lengths):
    run(3, head_dim, lengths, (1, 1))


@needs_hopper
@pytest.mark.parametrize(("head_dim", "deterministic"), [(128, True), (256, False)])
def test_v3_with_a_mask_and_keys_that_no_query_sees(two_sms, head_dim, deterministic):
    mask = torch.rand(140, 150) > 0.2
    mask[:, 5:9] = mask[:, -3:] = False
    run(3, head_dim, (140, 150), mask=mask, deterministic=deterministic)


@needs_hopper
def test_v3_with_empty_lines_in_a_block_mask(two_sms):
    """One block of queries and one of keys have nothing on their lists."""
    blocks = torch.tensor([[1, 0, 1], [0, 0, 0], [0, 0, 1]]).bool()
    run(3, 64, (270, 300), block_mask=flashtrio.BlockMask(blocks))


@needs_hopper
def test_v3_with_a_tiled_bias(two_sms):
    run(3, 128, (140, 152), bias=torch.randn(2, 140, 152).bfloat16())


@needs_hopper
def test_v3_with_the_backwards_tile_for_long_sequences(two_sms):
    with backward_with(LONG_128):
        run(3, 128, (175, 150), (3, 3), causal=True)


@needs_hopper
@both_kinds
@pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (59, True), (128, False), (128, True), (256, False)])
def test_fp8(two_sms, kind, head_dim, causal):
    """The first shape has several jobs for a block, and the second has sums that go through shared memory."""
    for seqlen_q, seqlen_k, heads in ((5, 130, 7), (140, 1600, 1)):
        q, k, v = (x.to(E4M3) for x in normal(seqlen_q, seqlen_k, head_dim, heads=heads))
        if kind == "plain":
            descale = torch.ones(1, device=DEVICE)
            out = flashtrio.attention_fp8([x.to(DEVICE) for x in (q, k, v)], causal=causal, v_descale=descale)
        else:
            out = flashtrio.attention(*(x.bfloat16().to(DEVICE) for x in (q, k, v)), causal=causal, fp8=True)
        assert relative_error(out, flashtrio.attention(q.double(), k.double(), v.double(), causal=causal)) < 0.07


@pytest.mark.parametrize("version", [V2])
@pytest.mark.parametrize("head_dim", [59, 128])
def test_forward_mode(version, head_dim):
    tensors = tuple(torch.randn(1, seqlen, 1, head_dim).bfloat16() for seqlen in (200, 300, 300))
    moved = tuple(x.to(DEVICE) for x in tensors)
    got = torch.func.jvp(partial(flashtrio.attention, causal=True, version=version), moved, moved)[1]
    expected = torch.func.jvp(partial(flashtrio.attention, causal=True), tensors, tensors)[1]
    assert (got.cpu() - expected).float().norm() < 0.01 * expected.float().norm()


@needs_hopper
@pytest.mark.parametrize(("mode", "head_dim"), [("int8", 64), ("int8", 100), ("int8", 256), (True, 128)])
def test_fp8_on_packed_sequences_with_every_feature(two_sms, mode, head_dim):
    q, k, v = (x[0].bfloat16() for x in normal(330, 1400, head_dim))
    options = {"window": (1100, 3), "softcap": 5.0, "sinks": torch.randn(2)}

    def attend(device, **more):
        bounds = (torch.tensor(x, dtype=torch.int32, device=device) for x in ([0, 7, 7, 330], [0, 130, 135, 1400]))
        return flashtrio.attention_varlen(*(x.to(device) for x in (q, k, v)), *bounds, 323, 1265, **more)

    assert relative_error(attend(DEVICE, fp8=mode, **on_device(options)), attend("cpu", **options).double()) < 0.07


@needs_hopper
@pytest.mark.parametrize("head_dim", [40, 128, 256])
def test_fp8_beside_the_late_quantiser(two_sms, monkeypatch, head_dim):
    monkeypatch.setattr("flashtrio.v3.fp8.int8_quantize.late_share", lambda *_: (1, 1))
    tensors = [x.bfloat16() for x in normal(70, 1100, head_dim, batch=2, heads=1)]
    got = flashtrio.attention(*(x.to(DEVICE) for x in tensors), fp8="int8")
    assert relative_error(got, flashtrio.attention(*tensors).double()) < 0.07


SERVED = {
    "boxes": {"head_dim": 128, "appends": True, "rotates": True},
    "gathered rows": {"head_dim": 80, "value_dim": 48, "page_size": 5, "nodes": 20},
    "e4m3": {"head_dim": 256, "e4m3": "kv", "appends": True},
    "latent": {"heads": 16, "kv_heads": 1, "head_dim": 576, "value_dim": 512, "latent": "shared", "appends": True},
}


@needs_hopper
@pytest.mark.parametrize("kind", SERVED)
def test_paged_batches_with_right_and_wrong_tables(kind):
    """Decoding rows are split, beside a prompt and an empty sequence."""
    batch = Batch([700, 0, 300, 21], [1, 0, 290, 3], **SERVED[kind])
    batch.check(version=3)
    named = batch.arguments()
    named["page_table"][0, 1] = 2**30
    named["cache_seqlens"][2] = 2**31 - 1
    out = flashtrio.attention_with_kvcache(**named, version=3).cpu()
    assert out[:291].isnan().all() and out[291:].isfinite().all()
