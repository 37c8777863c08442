"""What is peculiar to v2: the blocks that its loops visit, its tanh, and the ways in which it divides work."""

import itertools

import pytest
import torch
from support.backends import DEVICE, runs_triton
from support.checks import check, check_forward, inputs

from flashtrio.api.platform import installed
from flashtrio.params import AttentionParams

pytestmark = runs_triton

if installed("triton"):
    import triton
    import triton.language as tl

    from flashtrio.triton_common.block_info import key_span, query_span, token_at
    from flashtrio.triton_common.grid import Sizes
    from flashtrio.triton_common.scores import exact_tanh, score_mod_of, seqlen_info

    @triton.jit
    def count_visits(Visits, Cases, score_mod, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr):
        """Visits is (case, pass, EDGE, query block, key block), with room for 8 blocks a side."""
        case, visits = Cases + 4 * tl.program_id(0), Visits + 256 * tl.program_id(0)
        sizes = Sizes(1, 1, 1, tl.load(case), tl.load(case + 1), tl.load(case + 2), tl.load(case + 3))
        info = seqlen_info(score_mod, None, sizes, 0, 0)
        for EDGE in tl.static_range(2):
            for row in range(0, sizes.seqlen_q, BLOCK_Q):
                keys = key_span(score_mod, None, info, row, EDGE, BLOCK_Q, BLOCK_K)
                for at in range(keys.start, keys.stop, BLOCK_K):
                    key_block = token_at(keys, None, info, row, at) // BLOCK_K
                    tl.atomic_add(visits + 64 * EDGE + row // BLOCK_Q * 8 + key_block, 1)
            for col in range(0, sizes.seqlen_k, BLOCK_K):
                queries = query_span(score_mod, None, info, col, EDGE, BLOCK_Q, BLOCK_K)
                for at in range(queries.start, queries.stop, BLOCK_Q):
                    query_block = token_at(queries, None, info, col, at) // BLOCK_Q
                    tl.atomic_add(visits + 128 + 64 * EDGE + query_block * 8 + col // BLOCK_K, 1)

    @triton.jit
    def apply_tanh(X, SIZE: tl.constexpr):
        at = X + tl.arange(0, SIZE)
        tl.store(at, exact_tanh(tl.load(at)))


@pytest.mark.parametrize(("block_q", "block_k"), [(4, 2), (2, 4)])
def test_a_window_visits_each_seen_block_once_and_no_other(block_q, block_k):
    lengths, windows = [(12, 12), (15, 6), (3, 15)], [(0, 0), (1, 4), (9, 0), (7, 6), (15, 2), (2, 15)]
    cases = [(sq, sk, min(left, sk), min(right, sq)) for (sq, sk), (left, right) in itertools.product(lengths, windows)]
    visits = torch.zeros(len(cases), 2, 2, 8, 8, dtype=torch.int32, device=DEVICE)
    score_mod, _ = score_mod_of(AttentionParams(1.0, causal=True, window=(0, 0)), torch.float16)
    count_visits[(len(cases),)](
        visits, torch.tensor(cases, dtype=torch.int32, device=DEVICE), score_mod, block_q, block_k
    )

    rows, cols = torch.arange(8 * block_q)[:, None], torch.arange(8 * block_k)
    for (seqlen_q, seqlen_k, left, right), passes in zip(cases, visits.cpu(), strict=True):
        ahead = cols - (rows + seqlen_k - seqlen_q)
        band = (ahead >= -left) & (ahead <= right) & (cols < seqlen_k)
        seen = (band & (rows < seqlen_q)).view(8, block_q, 8, block_k).any(3).any(1)
        whole = band.view(8, block_q, 8, block_k).all(3).all(1)
        harmless = (band | (rows >= seqlen_q)).view(8, block_q, 8, block_k).all(3).all(1)
        for clear, edge in passes:
            assert torch.equal(clear + edge, seen.int()), (seqlen_q, seqlen_k, left, right)
            assert not (clear.bool() & ~harmless).any() and not (edge.bool() & whole).any()


def test_the_exact_tanh_keeps_float32s_digits_at_every_size():
    x = torch.cat([torch.logspace(-30, 30, 255), torch.linspace(0, 10, 256), torch.tensor([torch.inf])])
    x = torch.cat([x, -x]).to(DEVICE)
    exact = x.double().tanh()
    apply_tanh[(1,)](x, len(x))
    torch.testing.assert_close(x.double(), exact, rtol=2 * torch.finfo(torch.float32).eps, atol=0)


def test_sequences_that_share_a_bias_each_get_their_programs():
    """They take turns in groups, and the last group is smaller."""
    check_forward(2, *inputs(17, 8, 16, torch.float32, batch=6), bias=torch.randn(2, 17, 8, device=DEVICE))


@pytest.mark.parametrize("enough", [1, 3, 512], ids=["whole", "in unequal parts", "a part for each sharer"])
def test_the_biass_gradient_however_its_sum_is_split(enough, monkeypatch):
    monkeypatch.setattr("flashtrio.v2.bias_gradient.ENOUGH_PROGRAMS", enough)
    check(2, *inputs(9, 24, 16, kv_heads=1), bias=torch.randn(9, 24, device=DEVICE).half())


def test_the_widest_float32_heads_on_a_card_with_little_shared_memory(monkeypatch):
    monkeypatch.setattr("flashtrio.v2.backward.is_hopper", lambda: False)
    trained = {"bias": torch.randn(16, 32, device=DEVICE), "sinks": torch.randn(1, device=DEVICE)}
    check(2, *inputs(16, 32, 260, torch.float32, batch=1, heads=1, value_dim=300), through_lse=True, **trained)
