"""The interval arithmetic of v3/cuda/range.cuh. A range that is too narrow shows or hides a whole tile wrongly."""

import random
from functools import partial

import pytest
import torch
from support.backends import DEVICE, kernels_need_gpu, runs_v3
from support.checks import inputs

import flashtrio

pytestmark = [runs_v3, pytest.mark.usefixtures("hopper")]

BATCH, HEADS, SEQLEN_Q, SEQLEN_K = 2, 2, 400, 500
# Each capital letter is another expression: an integer or a bool. N is a number and D a divisor. Most forms change
# slowly, so that their ranges settle some tiles and not others.
FORMS = {
    "I": [
        "I + I", "I - I", "N - I", "I * D", "I * I // 300", "I // D", "I % (50 * D)", "I // (I.abs() + 1)", "-I",
        "I.abs()", "torch.minimum(I, I)", "torch.maximum(I, I)", "torch.where(B, I, I)", "I + B * N",
    ],
    "B": ["I < I", "I <= I", "I > N", "I >= I", "I // 128 == I // 128", "I // -128 != I // 128"],
}  # fmt: skip
LEAVES = {
    "I": [
        "q_idx", "kv_idx", "q_idx - kv_idx", "q_idx + N", "kv_idx - N", "kv_idx - lengths[b]", "q_idx - 128 * h",
        "blocks[q_idx // 128, kv_idx // 128]", "blocks[-1 - q_idx // 128, b]",
    ],
    "B": ["q_idx > kv_idx", "kv_idx < lengths[b]", "blocks[q_idx // 128, kv_idx // 128] > 0"],
}  # fmt: skip
NUMBERS = {"N": (-256, -129, -128, -1, 0, 1, 127, 128, 255, 300), "D": (-7, -3, -2, -1, 1, 2, 3, 5)}
JOINED = ["B", "B & B", "B | B", "B ^ B", "~B & B"]
# The first and last values of a tile, where a bound that is off by one shows. `n` runs over those of AT_EDGES.
EDGES = [
    "(q_idx - kv_idx < n) ^ (kv_idx + q_idx <= n + 255)",
    "((kv_idx - q_idx).abs() >= n) ^ (torch.minimum(q_idx, kv_idx) * -3 < torch.maximum(q_idx, kv_idx) - 4 * n)",
    "((n - kv_idx) // -128 == (q_idx - n) // 128) | (q_idx * -kv_idx > n * n - 2 * n * n)",
]
AT_EDGES = (-128, -127, 0, 1, 2, 127, 128, 129, 255, 256)


def expanded(form, depth, generator):
    def part(x):
        if x in NUMBERS:
            return f"({generator.choice(NUMBERS[x])})"
        return expanded(generator.choice((FORMS if depth else LEAVES)[x]), depth - 1, generator) if x in FORMS else x

    return f"({''.join(map(part, form))})"


def function_and_tensor(source, **numbers):
    lengths = torch.tensor([256, 301], device=DEVICE)
    blocks = torch.randint(-300, 300, (4, 4), dtype=torch.int32, generator=torch.Generator().manual_seed(0)).to(DEVICE)
    names = {"torch": torch, "lengths": lengths, "blocks": blocks, **numbers}
    mask_mod = eval(f"lambda b, h, q_idx, kv_idx: {source}", names)
    sizes = BATCH, HEADS, SEQLEN_Q, SEQLEN_K
    indices = (torch.arange(size, device=DEVICE).view(-1, *[1] * (3 - axis)) for axis, size in enumerate(sizes))
    return mask_mod, mask_mod(*indices).expand(sizes)


def assert_same_as_a_tensor(source, **numbers):
    """With equal scores and whole values every sum is exact, so the order of the tiles changes no bit."""
    mask_mod, mask = function_and_tensor(source, **numbers)
    q, k, v = inputs(SEQLEN_Q, SEQLEN_K, batch=BATCH, heads=HEADS)
    attend = partial(flashtrio.attention, q.zero_(), k, v.mul_(4).round_(), return_lse=True, version=3)
    (out, lse), (expected, expected_lse) = attend(mask_mod=mask_mod), attend(mask=mask)
    assert torch.equal(lse.exp().round().long(), mask.sum(3)), (source, numbers)
    assert torch.equal(lse, expected_lse), (source, numbers)
    assert torch.equal(out, expected), (source, numbers)


@pytest.mark.parametrize("seed", range(24))
def test_random_functions(seed):
    kernels_need_gpu(3, unless=seed < 4)
    generator = random.Random(seed)
    while True:  # A mask that shows nearly all or nothing would test little.
        source = expanded(generator.choice(JOINED), 3, generator)
        if 0.1 < function_and_tensor(source)[1].float().mean() < 0.9:
            return assert_same_as_a_tensor(source)


@pytest.mark.parametrize("source", EDGES, ids=["sums", "extremes", "products and quotients"])
def test_bounds_at_the_edges_of_tiles(source):
    kernels_need_gpu(3, unless=source == EDGES[0])
    for n in AT_EDGES:
        assert_same_as_a_tensor(source, n=n)
