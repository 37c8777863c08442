"""Head dims off the tuned ones, and V's own."""

import pytest
import torch
from support.backends import GPU, PORTABLE, V1, V2, V3, hurried, kernels_need_gpu
from support.checks import check, inputs
from support.features import random, score_changes
from support.varlen import check_varlen, packed_inputs

import flashtrio

ODD = (1, 8, 31, 40, 59, 72, 80, 96, 111, 160, 256)


def cases(*groups):
    return [
        pytest.param(*version.values, *dims, marks=version.marks, id="-".join(map(str, (version.id, *dims))))
        for versions, all_dims in groups
        for version in versions
        for dims in all_dims
    ]


def cut_from_wider(tensors):
    """With NaN beside each row."""
    return [torch.nn.functional.pad(x, (0, 8), value=torch.nan)[..., :-8] for x in tensors]


@pytest.mark.parametrize(
    ("version", "head_dim"),
    cases(
        ([PORTABLE, V1, V2], [(size,) for size in ODD]),
        ([PORTABLE, V2], [(257,), (512,)]),
        ([V3], [(size,) for size in (16, 24, *ODD, 264, 320, 448) if size >= 16 and size % 8 == 0]),
    ),
)
def test_cut_from_wider_tensors(version, head_dim):
    kernels_need_gpu(version, unless=head_dim == 40 or (version != 3 and head_dim != 257))
    seqlen_q = 70 if hurried(version) else 130
    q, k, v = cut_from_wider(inputs(seqlen_q, 130, head_dim, batch=1, heads=2 if GPU or head_dim <= 256 else 1))
    got, _ = check(version, q, k, v)
    assert torch.equal(got["out"], flashtrio.attention(q, k, v, version=version))
    check(version, q[:, :1], k, v)


@pytest.mark.parametrize(
    ("version", "head_dim", "value_dim"),
    cases(([PORTABLE, V2, V3], [(192, 128), (40, 136), (512, 16), (32, 328)]), ([PORTABLE, V2], [(512, 3), (5, 300)])),
)
def test_vs_own(version, head_dim, value_dim):
    kernels_need_gpu(version, unless=head_dim == 192)
    tensors = inputs(40, 70, head_dim, kv_heads=1, value_dim=value_dim)
    got, _ = check(version, *cut_from_wider(tensors), causal=True, through_lse=True)
    assert got["out"].shape == (2, 40, 2, value_dim)


@pytest.mark.parametrize("version", [PORTABLE, V2, V3])
def test_vs_own_with_everything_else(version):
    kernels_need_gpu(version)
    tensors = packed_inputs(90, 150, 192, torch.bfloat16, kv_heads=1, value_dim=128)
    options = score_changes(2) | {"sinks": random(2), "dropout_p": 0.25, "deterministic": True}
    check_varlen(version, *tensors, [0, 70, 90], [0, 20, 150], **options)
