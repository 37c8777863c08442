"""The oracle and the rule, checked against things that do not depend on them."""

import math

import pytest
import torch
from checks import assert_within_rule, inputs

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


def test_standard_dropout_keeps_the_mean():
    q, k, v = torch.zeros(1, 512, 1, 8), torch.zeros(1, 64, 1, 8), torch.ones(1, 64, 1, 8)
    out = standard_attention(q, k, v, dropout_p=0.5)
    assert out.mean().item() == pytest.approx(1, abs=0.03)
    assert out.std().item() == pytest.approx(1 / 8, rel=0.2)


@pytest.mark.parametrize("fault", [0.01, torch.nan])
def test_the_rule_rejects_one_wrong_element(fault):
    q, k, v = inputs(64, 64)
    exact, standard = exact_attention(q, k, v), standard_attention(q, k, v)
    assert_within_rule("out", exact.half(), standard, exact)
    wrong = exact.half()
    wrong[1, 63, 1, 63] += fault
    with pytest.raises(AssertionError):
        assert_within_rule("out", wrong, standard, exact)
