"""The oracle and the rule, checked against things that do not depend on them."""

import itertools
import math
import re

import pytest
import torch
from support.checks import assert_within_rule, inputs

from flashtrio import attention
from flashtrio.reference import exact_attention, standard_attention


def test_reference_matches_a_loop_over_rows():
    q, k, v = (x.cpu().double() for x in inputs(6, 4, head_dim=3, heads=4, kv_heads=2))
    mask = torch.rand(2, 1, 6, 4) > 0.3
    out, lse = exact_attention(q, k, v, causal=True, mask=mask, scale=0.7, return_lse=True)
    for b, h, i in torch.cartesian_prod(*map(torch.arange, (2, 4, 6))).tolist():
        weights = {j: math.exp(0.7 * q[b, i, h] @ k[b, j, h // 2]) for j in range(4) if j <= i - 2 and mask[b, 0, i, j]}
        total = sum(weights.values())
        expected = sum((w / total * v[b, j, h // 2] for j, w in weights.items()), torch.zeros(3, dtype=torch.float64))
        torch.testing.assert_close(out[b, i, h], expected)
        assert lse[b, h, i].item() == pytest.approx(math.log(total) if weights else -math.inf)


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(7, 4), (4, 7)])
@pytest.mark.parametrize(("left", "right"), [(2, 1), (None, 1), (1, None)])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_every_option_matches_a_loop_over_rows(seqlen_q, seqlen_k, left, right, with_sinks):
    q, k, v = (x.cpu().double() for x in inputs(seqlen_q, seqlen_k, 3, heads=4, kv_heads=2, value_dim=2))
    slopes, sinks, bias = (torch.randn(shape).double() for shape in ((2, 4), (4,), (4, seqlen_q, seqlen_k)))
    bias[bias < -0.5], sinks[0], keep = -math.inf, -math.inf, torch.rand(2, 4, seqlen_q, seqlen_k) > 0.25
    out, lse = exact_attention(
        q, k, v, scale=0.7, window=(left, right), softcap=1.5, alibi_slopes=slopes, bias=bias,
        sinks=sinks if with_sinks else None, dropout_p=0.25, keep=keep, return_lse=True,
    )  # fmt: skip
    for b, h, i in itertools.product(range(2), range(4), range(seqlen_q)):
        place, total, weighted = i + seqlen_k - seqlen_q, math.exp(sinks[h]) * with_sinks, torch.zeros(2).double()
        for j in range(seqlen_k):
            if (left is None or j >= place - left) and (right is None or j <= place + right):
                score = 1.5 * math.tanh(0.7 * q[b, i, h] @ k[b, j, h // 2] / 1.5)
                weight = math.exp(score - slopes[b, h] * abs(place - j) + bias[h, i, j])
                total += weight
                weighted += weight * v[b, j, h // 2] / 0.75 * keep[b, h, i, j]
        assert out[b, i, h].tolist() == pytest.approx((weighted / (total or 1)).tolist())
        assert lse[b, h, i].item() == pytest.approx(math.log(total) if total else -math.inf)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 1, 9]),
        ({"window": (1, 0)}, [0, 1, 9]),
        ({"softcap": 2.0}, [1, 1, math.exp(2 * 0.8)]),  # tanh(ln 3) = 0.8
        ({"alibi_slopes": torch.tensor([math.log(2)])}, [1 / 4, 1 / 2, 9]),
        ({"bias": torch.tensor([5.0, 0, 1]).log()}, [5, 0, 9]),
        ({"sinks": torch.tensor([math.log(7)])}, [1, 1, 9, 7]),
        ({"softcap": 2.0, "bias": torch.tensor([0, 0, 4.0])}, [1, 1, math.exp(1.6 + 4)]),  # a bias is not capped
    ],
    ids=lambda value: "+".join(value) if isinstance(value, dict) else "",
)
def test_weights_worked_out_by_hand(options, weights):
    """One query, whose scores are 0, 0 and ln 9. With V the identity, the output shows the weights."""
    q, k, v = torch.ones(1, 1, 1, 1), torch.tensor([1.0, 1, 9]).log().view(1, 3, 1, 1), torch.eye(3).view(1, 3, 1, 3)
    out, lse = exact_attention(q, k, v, return_lse=True, **options)
    assert out.flatten().tolist() == pytest.approx([weight / sum(weights) for weight in weights[:3]])
    assert lse.item() == pytest.approx(math.log(sum(weights)))


def test_standard_dropout_keeps_the_mean():
    q, k, v = torch.zeros(1, 512, 1, 8), torch.zeros(1, 64, 1, 8), torch.ones(1, 64, 1, 8)
    out = standard_attention(q, k, v, dropout_p=0.5)
    assert out.mean().item() == pytest.approx(1, abs=0.03)
    assert out.std().item() == pytest.approx(1 / 8, rel=0.2)


@pytest.mark.parametrize("reference", [exact_attention, standard_attention])
@pytest.mark.parametrize(
    "bad",
    [
        {"softcap": 0.0}, {"softcap": -1.0}, {"window": (-1, -1)}, {"window": 3}, {"dropout_p": 1.5},
        {"scale": math.nan}, {"causal": "no"}, {"mask": torch.ones(4, 4)}, {"sinks": torch.ones(3)},
        {"alibi_slopes": torch.ones(5)}, {"bias": torch.ones(4, 5)}, {"k": torch.ones(1, 4, 3, 8)},
    ],
    ids=lambda bad: next(iter(bad)),
)  # fmt: skip
def test_a_bad_argument_gets_the_error_that_attention_gives(reference, bad):
    arguments = dict.fromkeys("qkv", torch.ones(1, 4, 2, 8)) | bad
    with pytest.raises((TypeError, ValueError)) as expected:
        attention(**arguments)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        reference(**arguments)


@pytest.mark.parametrize("fault", [0.01, torch.nan])
def test_the_rule_rejects_one_wrong_element(fault):
    q, k, v = inputs(64, 64)
    exact, standard = exact_attention(q, k, v), standard_attention(q, k, v)
    assert_within_rule("out", exact.half(), standard, exact)
    wrong = exact.half()
    wrong[1, 63, 1, 63] += fault
    with pytest.raises(AssertionError):
        assert_within_rule("out", wrong, standard, exact)
