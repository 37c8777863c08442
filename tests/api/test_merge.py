"""merge_attention."""

import math
from functools import partial

import pytest
import torch
from support.backends import DEVICE, every_version
from support.checks import assert_lse_is_close, assert_within_rule, everything, filled, inputs, leaves, ramp

import flashtrio
from flashtrio import merge_attention
from flashtrio.reference import exact_attention, standard_attention


def in_parts(q, k, v, return_lse, version):
    """Causal. The first queries see nothing of the last part, and the second part has no keys."""
    attend = partial(flashtrio.attention, q, return_lse=True, version=version)
    parts = attend(k[:, :20], v[:, :20]), attend(k[:, :0], v[:, :0]), attend(k[:, 20:], v[:, 20:], causal=True)
    return merge_attention(*zip(*parts, strict=True))


@every_version
def test_parts_give_the_whole_and_its_gradients(version):
    q, k, v = inputs(31, 50, kv_heads=1)
    seeds = torch.randn_like(q), torch.randn(2, 2, 31, device=DEVICE)
    got = everything(partial(in_parts, version=version), q, k, v, *seeds)
    standard = everything(partial(standard_attention, causal=True), q, k, v, *seeds)
    exact = everything(partial(exact_attention, causal=True), q.double(), k.double(), v.double(), *seeds)
    for name in ("out", "dq", "dk", "dv"):
        assert_within_rule(name, got[name], standard[name], exact[name])
    assert_lse_is_close(got["lse"], exact["lse"])


@pytest.mark.parametrize("marks", [(-math.inf, -math.inf), (math.inf, math.inf), (-math.inf, math.inf)], ids=str)
def test_an_empty_part_changes_nothing_and_two_stay_empty(marks):
    """flashtrio marks a row that sees no key with an LSE of -inf, and flash-attn 2 with +inf."""
    out, lse = flashtrio.attention(filled(5, 0), filled(2, 0), ramp(2), causal=True, return_lse=True)
    lses = lse.nan_to_num(neginf=marks[0]), torch.full_like(lse, marks[1])
    parts = leaves(out, torch.full_like(out, torch.nan), *lses)
    merged = merge_attention(parts[:2], parts[2:])
    assert merged[0][0, :, 0, 0].tolist() == [0, 0, 0, 1, 1.5]
    assert merged[1].flatten().tolist() == pytest.approx([-math.inf] * 3 + [0, math.log(2)])
    gradients = torch.autograd.grad(merged, parts, [torch.ones_like(x) for x in merged])
    assert [x.reshape(5, -1)[:, 0].tolist() for x in gradients] == 2 * [[0, 0, 0, 1, 1], [0] * 5]


def test_huge_equal_lses_give_the_mean():
    lse = torch.full((1, 1, 1), 1e12, device=DEVICE)
    assert merge_attention([filled(1, 1), filled(1, 3)], [lse, lse])[0].eq(2).all()


def test_nan_in_an_lse_is_not_taken_for_an_empty_part():
    lses = torch.tensor([torch.nan, -torch.inf], device=DEVICE).view(2, 1, 1, 1)
    assert all(x.isnan().all() for x in merge_attention([filled(1, 1)] * 2, lses))


def test_stacked_parts_pass_gradcheck_and_compile():
    outs, lses = leaves(*(torch.randn(shape, dtype=torch.float64) for shape in ((3, 1, 4, 2, 3), (3, 1, 2, 4))))
    assert torch.autograd.gradcheck(merge_attention, (outs, lses))
    compiled = torch.compile(merge_attention, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(outs, lses), merge_attention(outs, lses))


OUT, LSE = torch.zeros(1, 5, 2, 8, dtype=torch.float16), torch.zeros(1, 2, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "at least one, got 0 and 0"),
        ([OUT, OUT], [LSE], ValueError, "equally many parts"),
        (OUT, LSE, ValueError, r"outs as one tensor must stack parts of 4 axes, got shape \(1, 5, 2, 8\)"),
        (iter([OUT]), [LSE], TypeError, "outs must be a list or tuple"),
        ([OUT], [None], TypeError, r"lses\[0\] must be a torch.Tensor"),
        ([OUT[0]], [LSE], ValueError, r"outs\[0\] must have shape \(batch"),
        ([OUT.int()], [LSE], TypeError, r"outs\[0\] must be float16, "),
        ([OUT, OUT.float()], [LSE, LSE], TypeError, r"outs\[1\] must be float16, got torch.float32"),
        ([OUT, OUT[..., :4]], [LSE, LSE], ValueError, r"outs\[1\] must have outs\[0\]'s shape"),
        ([OUT], [LSE.mT], ValueError, r"lses\[0\] must have shape \(batch, heads, seqlen_q\), \(1, 2, 5\)"),
        ([OUT], [LSE.half()], TypeError, r"lses\[0\] must be float32"),
        ([OUT], [LSE.to("meta")], ValueError, r"lses\[0\] must be on outs\[0\]'s device"),
    ],
)
def test_bad_parts_are_named(outs, lses, error, message):
    with pytest.raises(error, match=message):
        merge_attention(outs, lses)
