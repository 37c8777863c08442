"""Every version against float64, over shapes, dtypes and head dims."""

import itertools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.backends import (  # fmt: skip
    DEVICE,
    GPU,
    PORTABLE,
    V1,
    V2,
    V3,
    both_halves,
    causal_or_not,
    every_version,
    hurried,
    needs_gpu,
    needs_hopper,
)
from support.checks import check, inputs, leaves
from support.varlen import varlen

import flashtrio
from flashtrio.v3.config import HEAD_DIMS


@every_version
@both_halves
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_each_tuned_kernel(version, dtype, causal, head_dim):
    """The interpreter runs bfloat16 as float32, where v1 has float16's tiles and v2 has tiles of 16 by 16."""
    lengths = (49, 81) if hurried(version) and dtype == torch.bfloat16 else (193, 321)
    check(version, *inputs(*lengths, head_dim, dtype, batch=2 if GPU else 1, heads=2), causal=causal)


@every_version
@causal_or_not
@pytest.mark.parametrize(
    "lengths", [(1, 1), (1, 300), (300, 1), (127, 129), (128, 128), (256, 256), (385, 63)], ids=str
)
def test_lengths_around_tile_edges(version, causal, lengths):
    check(version, *inputs(*lengths, batch=1 if hurried(version) and min(lengths) > 1 else 2), causal=causal)


@every_version
@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (3, 1)])
def test_grouped_heads(version, heads, kv_heads):
    check(version, *inputs(70, 270, heads=heads, kv_heads=kv_heads), causal=True)


@pytest.mark.parametrize("version", [PORTABLE, V2])
@causal_or_not
@pytest.mark.parametrize("head_dim", [24, 64, 256])
def test_float32(version, causal, head_dim):
    check(
        version, *inputs(49, 65, head_dim, torch.float32, batch=1 if hurried(version) and causal else 2), causal=causal
    )


@every_version
def test_gradient_through_the_lse(version):
    check(version, *inputs(150, 130), causal=True, through_lse=True)


@causal_or_not
def test_portable_over_many_tiles(causal):
    check("portable", *inputs(1100, 700, 16, batch=1), causal=causal)


def test_portable_takes_what_no_kernel_does():
    check(None, *inputs(20, 30, 600, value_dim=24))


def test_portable_passes_gradcheck_in_float64():
    mask = torch.rand(5, 7) > 0.3
    mask[:, 0] = True

    def attend(q, k, v):
        torch.manual_seed(1)
        return flashtrio.attention(q, k, v, causal=True, mask=mask, dropout_p=0.3, return_lse=True)

    assert torch.autograd.gradcheck(attend, leaves(*(x.cpu() for x in inputs(5, 7, 3, torch.float64, 1, 2, 1))))


@pytest.mark.parametrize("packed", [False, True], ids=["batch", "packed"])
def test_portable_passes_gradcheck_with_everything_on(packed):
    q, k, v = inputs(5, 7, 3, torch.float64, 1, 2, 1, value_dim=2)
    sinks, bias = (torch.randn(shape, dtype=torch.float64, device=DEVICE) for shape in ((2,), (2, 5, 7)))
    options = {"window": (3, 1), "softcap": 1.5, "alibi_slopes": sinks.abs(), "dropout_p": 0.3, "return_lse": True}

    def attend(q, k, v, sinks, bias=None):
        torch.manual_seed(1)
        if packed:
            return varlen([0, 1, 1, 4], [1, 3, 4, 7], sinks=sinks, **options)(q[0], k[0], v[0])
        return flashtrio.attention(q, k, v, sinks=sinks, bias=bias, **options)

    assert torch.autograd.gradcheck(attend, leaves(q, k, v, sinks, *([] if packed else [bias])), fast_mode=True)


@needs_gpu
@every_version
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("shape", [(1, 4099, 4225, 3), (3, 1000, 1100, 5), (25, 385, 300, 7)], ids=str)
def test_long_sequences_and_more_jobs_than_sms(version, causal, head_dim, shape):
    batch, seqlen_q, seqlen_k, heads = shape
    check(version, *inputs(seqlen_q, seqlen_k, head_dim, torch.bfloat16, batch, heads), causal=causal)


@needs_hopper
@both_halves
@causal_or_not
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_v3_at_each_head_dim(dtype, causal, head_dim):
    """The first shape has 640 or more jobs in each pass, for an H100's 132 SMs. The second has the long tiles."""
    check(3, *inputs(130, 200, head_dim, dtype, batch=40, heads=16, kv_heads=8), causal=causal)
    check(3, *inputs(1700, 1900, head_dim, dtype, batch=1, heads=4, kv_heads=2), causal=causal, through_lse=True)


@needs_hopper
@causal_or_not
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_v3_repeats_its_bits_on_long_sequences(causal, head_dim):
    q, k, v = inputs(4500, 4500, head_dim, torch.bfloat16, batch=4, heads=8)
    first = flashtrio.attention(q, k, v, causal=causal, version=3)
    changed = sum((first != flashtrio.attention(q, k, v, causal=causal, version=3)).any() for _ in range(100))
    assert changed == 0


@pytest.mark.parametrize("version", [PORTABLE, V1, V2, V3])
@settings(max_examples=40 if GPU else 12, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_random_calls(version, data):
    seqlen_q, seqlen_k = data.draw(st.integers(1, 280)), data.draw(st.integers(1, 280))
    counts = [each for each in itertools.product((1, 2), repeat=3) if each.count(2) <= 1 or not hurried(version)]
    batch, kv_heads, group = data.draw(st.sampled_from(counts))
    options = {"causal": data.draw(st.booleans()), "scale": data.draw(st.sampled_from([None, 0.05, -0.1]))}
    torch.manual_seed(data.draw(st.integers(0, 1000)))
    q, k, v = inputs(seqlen_q, seqlen_k, 64, torch.float16, batch, kv_heads * group, kv_heads)
    if data.draw(st.booleans()):
        q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    if version != 3 and data.draw(st.booleans()):
        options |= {"mask": torch.rand(batch, 1, 1, seqlen_k, device=q.device) > 0.2, "dropout_p": 0.25}
    check(version, q, k, v, **options)
