"""The block-sparse experiments, at toy sizes."""

from functools import partial

import pytest
import torch

import flashtrio
from experiments.harness import baselines, benchmark
from experiments.v1.sparse import density, fixed_keys, lengths
from experiments.v1.sparse.approximations import linear_attention, linformer
from flashtrio import BlockMask


@pytest.fixture
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", "cpu")
    monkeypatch.setattr(benchmark, "CHECKED_ROWS", 48)
    monkeypatch.setattr(benchmark, "rested", lambda calls: dict.fromkeys(calls, 1.0))
    for name in ("v1", "v2", "v3", "flex"):
        monkeypatch.setitem(baselines.IMPLEMENTATIONS, name, flashtrio.attention)
    monkeypatch.setattr(density, "SPARSE", {"v1": flashtrio.attention})


def test_scattered_blocks_have_the_density_in_every_line_and_the_diagonal():
    blocks = density.scattered(1024, 16, 1 / 8).blocks
    assert blocks.sum(1).unique().tolist() == [8]
    assert blocks.diagonal().all()


def test_flex_is_given_the_same_blocks_and_all_of_them_full():
    block_mask = density.scattered(1024, 128, 1 / 4)
    theirs = baselines._whole_blocks(block_mask)
    assert torch.equal(theirs.to_dense()[0, 0].bool(), block_mask.blocks)
    assert (theirs.seq_lengths, theirs.kv_num_blocks.sum()) == ((1024, 1024), 0)


def test_a_sparse_implementation_is_checked_against_its_own_pattern(on_the_cpu, monkeypatch):
    case = {"batch": 1, "heads": 1, "seqlen": 128, "head_dim": 16, "block_size": 16}
    rows = [(row["impl"], row["density"], row["outcome"]) for row in density.measure(**case)]
    assert rows == [("v1", None, "ok"), ("v2", None, "ok"), ("v3", None, "ok"), ("v1", 1 / 8, "ok")]
    local = partial(flashtrio.attention, block_mask=BlockMask.local(128, block_size=16))
    monkeypatch.setattr(density, "SPARSE", {"v1": lambda q, k, v, block_mask: local(q, k, v)})
    with pytest.raises(ArithmeticError, match=r"v1 0.125 .* is wrong"):
        density.measure(**case)


def test_every_length_has_exact_sparse_and_approximate_rows(on_the_cpu, monkeypatch):
    monkeypatch.setattr(lengths, "BATCH", 1)
    monkeypatch.setattr(lengths, "HEADS", 1)
    monkeypatch.setattr(lengths, "peak_mib", lambda attend, tensors: (1.0, None))
    rows = {row["impl"]: row for row in lengths.measure(512)}
    assert [row["outcome"] for row in rows.values()] == 7 * ["ok"]
    assert (rows["v1 sparse"]["density"], rows["v1"]["density"]) == (0.75, None)


def test_the_race_with_linformer_fixes_the_keys_of_each_query(on_the_cpu, monkeypatch):
    assert [fixed_keys.pattern(seqlen).blocks.sum(1).unique().tolist() for seqlen in (256, 4096)] == [[2], [4]]
    monkeypatch.setattr(fixed_keys, "BATCH", 1)
    monkeypatch.setattr(fixed_keys, "HEADS", 1)
    assert [row["outcome"] for row in fixed_keys.measure(640)] == 3 * ["ok"]


def test_linformer_ignores_padded_keys():
    q, k, v = torch.randn(3, 1, 32, 1, 8)
    mask = torch.arange(32).view(1, 1, 1, 32) < 20
    changed = [torch.cat([x[:, :20], x[:, 20:] + 5], 1) for x in (k, v)]
    assert torch.equal(linformer(q, k, v, mask), linformer(q, *changed, mask))


def test_linear_attention_is_its_quadratic_definition():
    q, k, v = torch.randn(3, 1, 20, 1, 8, dtype=torch.float64)
    weights = (torch.nn.functional.elu(q[0, :, 0]) + 1) @ (torch.nn.functional.elu(k[0, :, 0]) + 1).T
    torch.testing.assert_close(linear_attention(q, k, v)[0, :, 0], weights @ v[0, :, 0] / weights.sum(1, keepdim=True))


def test_linformer_sees_an_eighth_as_many_values():
    assert torch.linalg.matrix_rank(linformer(*torch.randn(3, 1, 32, 1, 16, dtype=torch.float64))[0, :, 0]) == 4
