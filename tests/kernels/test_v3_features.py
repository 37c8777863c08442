"""v3's features in each of its kernels, on the card or in its model, with several jobs for every thread block."""

import pytest
import torch
from support.backends import DEVICE, GPU, runs_v3
from support.checks import check, inputs
from support.features import random
from support.varlen import check_varlen, packed_inputs

from flashtrio.params import AttentionParams, Varlen

pytestmark = [runs_v3, pytest.mark.usefixtures("two_sms")]
DIMS = [(40, 56), (128, 128), (192, 128), (200, 208), *([(80, 80), (96, 96), (192, 192), (256, 256)] if GPU else [])]
CU_Q, CU_K = [3, 3, 140, 300, 305], [2, 30, 300, 300, 500]


@pytest.mark.parametrize(("head_dim", "value_dim"), DIMS)
def test_everything_at_once(head_dim, value_dim):
    tensors = packed_inputs(320, 520, head_dim, torch.bfloat16, kv_heads=1, value_dim=value_dim)
    changes = {"softcap": 3.0, "alibi_slopes": random(4, 2) / 16, "sinks": random(2), "dropout_p": 0.2}
    check_varlen(3, *tensors, CU_Q, CU_K, window=(70, 20), through_lse=True, deterministic=head_dim < 150, **changes)


@pytest.mark.parametrize("head_dim", [64, 192, *([128, 256] if GPU else [])])
def test_dropout_alone(head_dim):
    """Without a cap, P is rounded later. At head dim 64 the backward also has another tile."""
    check(3, *inputs(150, 270, head_dim, torch.bfloat16), dropout_p=0.3, causal=True)


@pytest.mark.parametrize("head_dim", [64, 256])
def test_rising_slopes_do_not_overflow_in_the_rows_past_the_end(head_dim):
    check(3, *inputs(3, 200, head_dim, torch.bfloat16), alibi_slopes=torch.tensor([-0.5, 0.5], device=DEVICE))


@pytest.mark.parametrize("count", [1, 2, 251, 252, 253, 1000])
def test_the_kernel_that_writes_the_bounds_follows_their_definition(count):
    from flashtrio.v3 import arguments, geometry, launches

    rising = torch.arange(count, device=DEVICE)
    cu_q, cu_k = ((rising + torch.randint_like(rising, -9, 9)).int() for _ in "qk")
    given, q, k = Varlen(cu_q, cu_k, 0, 0), random(1, count // 2, 1, 8), random(1, 2 * count, 1, 8)
    params = AttentionParams(1.0, varlen=given)
    seqlens, queued = arguments.Seqlens(geometry.addressable_inputs(q, k, k, params)[3]), launches.Launches()
    seqlens.arguments(params, written := seqlens.allocate(), queued)
    queued.run(stream=0)
    assert torch.equal(written, given.bounds(count // 2, 2 * count))
