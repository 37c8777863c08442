"""flash_attn_varlen_func with a block_table that is wrong or recycled, or with a max_seqlen that is too small."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import GPU, featured_versions
from support.checks import assert_within_rule, compare, incoming
from support.drop_in import compiled, ints, running_on, unchecked
from support.features import random
from support.varlen import one_by_one

from flashtrio.compat.flash_attn import _keys, flash_attn_interface, flash_attn_varlen_func

half = partial(random, dtype=torch.float16)


def unpaged(x, table, lengths):
    return torch.cat([x[row].flatten(0, 1)[:length] for row, length in zip(table, lengths, strict=True)])


def assert_right(out, q, k, v, **options):
    standard, exact = (
        one_by_one(*x, return_lse=True, **options)[0] for x in ((q, k, v), (q.double(), k.double(), v.double()))
    )
    assert_within_rule("out", out, standard, exact)


@featured_versions
@pytest.mark.parametrize(
    ("page", "length"), [(-1, 32), (2, 32), (1, 40)], ids=["-1", "past the pool", "past the table"]
)
@pytest.mark.parametrize("trains", [False, True], ids=["in place", "copied"])
def test_a_missing_page_spoils_its_sequence_and_reads_no_other(version, page, length, trains):
    q, (k, v) = half(6, 2, 64).requires_grad_(trains), half(2, 2, 16, 2, 64)
    call = q, k, v, ints([0, 3, 6]), ints([0, 16, 16 + length]), 3, length
    attend = partial(flash_attn_varlen_func, *call, return_attn_probs=True, block_table=ints([[0, 0], [1, page]]))
    if not GPU:
        with pytest.raises(ValueError, match=f"(got|cache_seqlens) {page if length == 32 else length}"):
            attend()
    with running_on(version), unchecked():
        out, lse, _ = attend()
    assert out[3:].isnan().all() and lse[:, 3:].isnan().all()
    assert_right(out[:3], q[:3], k[0], v[0], cu_q=[0, 3], cu_k=[0, 16])


def test_a_missing_page_spoils_its_sequence_when_compiled():
    q, (k, v), table = half(6, 2, 64), half(2, 2, 16, 2, 64), ints([[0, 0], [1, -1]])
    with mock.patch("flashtrio.api.cache_plan.check_values"):
        out = compiled(flash_attn_varlen_func)(q, k, v, ints([0, 3, 6]), ints([0, 16, 48]), 3, 32, block_table=table)
    assert out[3:].isnan().all()
    assert_right(out[:3], q[:3], k[0], v[0], cu_q=[0, 3], cu_k=[0, 16])


@featured_versions
@pytest.mark.parametrize("entry", [0, -1], ids=["nan", "-1"])
@pytest.mark.parametrize("checked", [False, True], ids=["unchecked", "checked"])
def test_keys_behind_the_window_are_ignored(version, entry, checked):
    q, (k, v), options = half(4, 2, 64), half(2, 5, 16, 2, 64), {"cu_q": [0, 3, 4], "cu_k": [0, 60, 69]}
    table = ints([[entry, 1, 2, 3], [4, -1, -1, -1]])

    def attend(q, k, v, return_lse):
        stale = torch.arange(80, device=q.device).view(5, 16, 1, 1) < 37  # two pages, and a part of the third
        k, v = (x + torch.where(stale, torch.nan, 0).half() for x in (k, v))
        bounds = map(ints, options.values())
        return flash_attn_varlen_func(q, k, v, *bounds, 3, 60, 0.0, None, True, (20, 0), 0.0, None, False, True, table)[
            :2
        ]

    def reference(q, k, v, return_lse):
        k, v = (unpaged(x, table.clamp(min=0), [60, 9]) for x in (k, v))
        return one_by_one(q, k, v, window=(20, 0), return_lse=True, **options)

    with running_on(version), torch.enable_grad() if checked else unchecked():
        compare(attend, reference, q, k, v, *incoming(q, v, False))


@pytest.mark.parametrize("how", ["eager", "unchecked", "compiled"])
@pytest.mark.parametrize("table", [[[0, 1], [2, 3]], [[0, 1], [0, 1]]], ids=["own pages", "shared pages"])
def test_a_max_seqlen_that_is_too_small_drops_nothing(how, table):
    q, (k, v) = half(9, 2, 64), half(2, max(table[1]) + 1, 16, 2, 64)
    attend = compiled(flash_attn_varlen_func) if how == "compiled" else flash_attn_varlen_func
    with unchecked() if how == "unchecked" else torch.no_grad():
        out = attend(q, k, v, ints([0, 2, 9]), ints([0, 32, 62]), 2, 16, block_table=ints(table))
    assert_right(out, q, *(unpaged(x, ints(table), [32, 30]) for x in (k, v)), cu_q=[0, 2, 9], cu_k=[0, 32, 62])


def test_without_a_gradient_the_pages_are_read_in_place(monkeypatch):
    monkeypatch.setattr(_keys, "out_of_pages", None)
    q, (k, v), table = half(5, 2, 64), half(2, 3, 16, 2, 64), ints([[2, 0], [1, -1]])
    out = flash_attn_varlen_func(q, k, v, ints([0, 4, 5]), ints([0, 20, 29]), 4, 20, block_table=table)
    assert_right(out, q, *(unpaged(x, table, [20, 9]) for x in (k, v)), cu_q=[0, 4, 5], cu_k=[0, 20, 29])


def test_a_wide_table_does_not_size_the_copy(monkeypatch):
    """The pool or max_seqlen_k does. Where neither holds the keys, the sequences that are left out get NaN."""
    monkeypatch.setattr(_keys, "SMALL_COPY", 0)
    q, (k, v), table = half(2, 2, 64), half(2, 2, 16, 2, 64), ints([[0, 1] + [-1] * 1000] * 2)
    q.requires_grad_()  # Only a call with a gradient copies its keys.
    attend = partial(flash_attn_varlen_func, q, k, v, ints([0, 1, 2]), ints([0, 32, 64]), 1, block_table=table)
    with (
        unchecked(),
        mock.patch.object(
            flash_attn_interface, "attention_varlen", wraps=flash_attn_interface.attention_varlen
        ) as core,
    ):
        out, cut = attend(32), attend(1)
    assert [len(call.args[1]) for call in core.call_args_list] == [64, 32]
    assert_right(out, q, *(unpaged(x, table[:, :2], [32, 32]) for x in (k, v)), cu_q=[0, 1, 2], cu_k=[0, 32, 64])
    assert cut[0].isfinite().all() and cut[1].isnan().all()
