"""Each variant of v3's backward, on the card or in its model, with several jobs for every thread block."""

import contextlib
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, causal_or_not, kernels_need_gpu, runs_v3
from support.checks import check, everything, inputs
from support.v3_tiles import backward_with

import flashtrio
from flashtrio.reference import exact_attention
from flashtrio.v3.backward import schedule
from flashtrio.v3.backward.config import LONG_128
from flashtrio.v3.config import HEAD_DIMS

pytestmark = [runs_v3, pytest.mark.usefixtures("two_sms")]
narrow_and_wide = pytest.mark.parametrize("head_dim", [64, 128, 256])


@causal_or_not
@pytest.mark.parametrize("deterministic", [False, True], ids=["default", "deterministic"])
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_each_tile_with_ragged_lengths(causal, deterministic, head_dim):
    """In the second shape most causal rows see no key, and a head has only one block of keys."""
    # Both the narrow kernel and the wide one serve several head dims, so each still meets all four settings.
    kernels_need_gpu(3, unless=(causal + deterministic + HEAD_DIMS.index(head_dim)) % 2 == 0)
    for seqlen_q, seqlen_k, heads in ((135, 270, 1), (200, 50, 3), (1, 1, 1)):
        tensors = inputs(seqlen_q, seqlen_k, head_dim, torch.bfloat16, batch=1, heads=heads)
        check(3, *tensors, causal=causal, deterministic=deterministic, through_lse=True)


@pytest.mark.parametrize(("head_dim", "causal"), [(128, False), (128, True), (80, True), (96, False)])
def test_the_tile_for_long_sequences(causal, head_dim):
    for seqlen_q, seqlen_k, heads in ((175, 270, 2), (161, 130, 1), (1, 200, 3)):
        with backward_with(LONG_128):
            check(3, *inputs(seqlen_q, seqlen_k, head_dim, batch=1, heads=heads), causal=causal, through_lse=True)


@narrow_and_wide
def test_jobs_of_a_single_step(head_dim):
    check(3, *inputs(5, 20, head_dim, torch.bfloat16, batch=3, heads=3))


@pytest.mark.parametrize(("head_dim", "deterministic"), [(64, False), (96, True), (192, False)])
@pytest.mark.parametrize("parts", [1, 2, 4])
def test_a_group_of_heads_whole_or_cut_up(head_dim, deterministic, parts):
    tensors = inputs(70, 130, head_dim, torch.bfloat16, batch=1, heads=8, kv_heads=2)
    with mock.patch("flashtrio.v3.backward.schedule.group_splits", return_value=parts):
        check(3, *tensors, causal=True, deterministic=deterministic, through_lse=True)


@pytest.mark.parametrize(("head_dim", "deterministic"), [(64, False), (128, True), (256, False)])
def test_under_a_window_a_group_goes_head_by_head(head_dim, deterministic):
    tensors = inputs(300, 300, head_dim, torch.bfloat16, batch=1, heads=3, kv_heads=1)
    with mock.patch("flashtrio.v3.backward.schedule.group_splits", return_value=1):
        check(3, *tensors, window=(70, 3), deterministic=deterministic)


@pytest.mark.parametrize(
    ("group", "wanted", "parts", "for_l2"),
    [(1, 9, 1, 1), (8, 1, 1, 1), (8, 3, 4, 4), (6, 3, 3, 3), (7, 2, 7, 1), (4, 9, 4, 2)],
)
def test_a_group_is_cut_into_the_fewest_equal_parts_that_are_enough(group, wanted, parts, for_l2):
    """For the sake of L2 alone, a group gets at most half as many parts as it has heads."""
    assert schedule.group_splits(group, schedule.WORK_TILES_WANTED, 1, 0, sms=wanted) == parts
    assert schedule.group_splits(group, 10**6, 1, wanted * schedule.L2_ELEMENTS // group, sms=1) == for_l2


def test_deterministic_cuts_groups_alike_in_any_batch():
    """Alone, this sequence has too few jobs for the SMs. The batch has enough."""
    tensors = inputs(20, 20, dtype=torch.bfloat16, batch=8, heads=4, kv_heads=1)
    tensors.append(torch.randn_like(tensors[0]))
    attend = partial(flashtrio.attention, deterministic=True, version=3)
    together, alone = everything(attend, *tensors), everything(attend, *(x[-1:] for x in tensors))
    torch.testing.assert_close(alone, {name: x[-1:] for name, x in together.items()}, rtol=0, atol=0)


@pytest.mark.parametrize(("head_dim", "long"), [(64, False), (128, False), (128, True), (256, False)])
@pytest.mark.parametrize("offset", [-2048, 2048])
def test_a_huge_lse_beside_ordinary_and_empty_rows(head_dim, long, offset):
    """Channel 0 adds `offset` to all scores of two queries, which changes no weight. Other blocks have no such row."""
    q, k, v = inputs(300, 280, head_dim, batch=1, heads=1)
    q[..., 0], k[..., 0] = 0, 256
    q[:, [40, 299], :, 0] = offset / 256 * 16
    options, seeds = {"causal": True, "scale": 1 / 16}, (torch.randn_like(q), torch.randn(1, 1, 300, device=DEVICE))
    with backward_with(LONG_128) if long else contextlib.nullcontext():
        got = everything(partial(flashtrio.attention, version=3, **options), q, k, v, *seeds)
    exact = everything(partial(exact_attention, **options), q.double(), k.double(), v.double(), *seeds)
    for name in ("dq", "dk", "dv"):
        error, size = (x[..., 1:].norm(dim=3) for x in (got[name] - exact[name], exact[name]))
        assert (error <= 4e-3 * (size + size.mean())).all(), name


@pytest.mark.parametrize("head_dim", [80, 256])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
        lambda x: torch.cat([x * torch.nan, x, x * torch.nan], 3)[..., x.shape[3] : -x.shape[3]],
        lambda x: x[:1, :, :1].expand_as(x),
    ],
    ids=["heads first", "cut from wider rows", "expanded"],
)
def test_the_strides_of_the_incoming_gradients_change_no_bit(head_dim, view):
    q, k, v = inputs(70, 30, head_dim, torch.bfloat16)
    dout, dlse = view(torch.randn_like(q)), torch.randn(70, 2, device=DEVICE).T.expand(2, 2, 70)
    attend = partial(flashtrio.attention, version=3)
    expected = everything(attend, q, k, v, dout.contiguous(), dlse.contiguous())
    torch.testing.assert_close(everything(attend, q, k, v, dout, dlse), expected, rtol=0, atol=0)
