"""Scores that keep a row's running maximum on the move, which v3 follows only when a weight would grow too big."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, both_halves, causal_or_not, every_version, general_versions, runs_v3
from support.fp8 import E4M3, assert_as_rounding_explains, both_kinds, prepared
from support.v3_tiles import forward_choices, forward_with

import flashtrio
from flashtrio.reference import exact_attention

KEYS = torch.arange(520)
ALONG = KEYS / 512
# Each is also used back to front, so it does not matter from which end a kernel starts.
PROFILES = {
    "creeps": 3 * ALONG,  # no step needs a new maximum, but all of them together do
    "climbs": 9 * ALONG,  # 128 keys gain about what v3 lets pass
    "crosses zero": 40 * ALONG - 20,
    "all negative": 9 * ALONG - 200,
    "jumps a little": 2.0 * (KEYS > 300),
    "jumps past float16": 12.0 * (KEYS > 300),
    "jumps past float32": 100.0 * (KEYS > 300) - 50,
    "one key stands out": 12.0 * (KEYS == 70),
    "huge": 3e4 * ALONG,
    "huge and negative": 3e4 * ALONG - 6e4,
}
NAMES = [*PROFILES, *(f"{name}, reversed" for name in PROFILES)]

# At head dim 64 one tile takes the scores on trust. The others differ in their width.
each_v3_tile = pytest.mark.parametrize(
    ("head_dim", "causal", "tiles"),
    [
        pytest.param(head_dim, causal, tiles, id=f"{head_dim}-{'causal' if causal else 'full'}-{index}")
        for head_dim, causal in ((64, False), (64, True), (128, True), (256, False))
        for index, tiles in enumerate(forward_choices(head_dim, causal))
    ],
)


def profiled(head_dim, dtype, seqlen_q=48):
    """One head for each of NAMES. With a scale of 1 the scores are its profile and some noise, exact in float32.

    The first 32 queries, two whole warps of v3, follow the profile. Each of the others has a slope of its own.
    """
    profiles = torch.stack(list(PROFILES.values()), 1)
    q, k = (torch.randint(-1, 2, (1, seqlen, len(NAMES), head_dim)) / 8 for seqlen in (seqlen_q, len(KEYS)))
    q[..., 0], k[..., 0] = 1, (torch.cat([profiles, profiles.flip(0)], 1) * 64).round() / 64
    q[:, 32:, :, 0] = torch.randint(-2, 3, (seqlen_q - 32, len(NAMES))) / 2
    return [x.to(dtype).to(DEVICE) for x in (q, k, torch.randn_like(k))]


def assert_only_rounding_is_lost(version, q, k, v, **options):
    """Each weight and each output is rounded once. The rule would allow more: standard attention rounds its scores."""
    out, lse = flashtrio.attention(q, k, v, scale=1.0, return_lse=True, version=version, **options)
    exact, exact_lse = exact_attention(q, k, v, scale=1.0, return_lse=True, **options)
    allowed = torch.finfo(q.dtype).eps * exact_attention(q, k, v.abs(), scale=1.0, **options) + 1e-5
    right = ((out - exact).abs() <= allowed).all(3).all(1)[0]
    assert [name for name, good in zip(NAMES, right.tolist(), strict=True) if not good] == []
    torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-6, atol=1e-4)


@general_versions
@causal_or_not
def test_profiles(version, causal):
    assert_only_rounding_is_lost(version, *profiled(64, torch.float16), causal=causal)


@every_version
@pytest.mark.parametrize("visible", [KEYS < 130, KEYS >= 390], ids=["first", "last"])
def test_profiles_with_whole_blocks_masked(version, visible):
    assert_only_rounding_is_lost(version, *profiled(64, torch.float16), mask=visible.to(DEVICE))


@runs_v3
@pytest.mark.usefixtures("hopper")
class TestV3:
    @each_v3_tile
    def test_profiles(self, head_dim, causal, tiles):
        """v3 starts from the last keys, so the first causal rows of a job begin with whole blocks masked."""
        with forward_with(tiles):
            assert_only_rounding_is_lost(3, *profiled(head_dim, torch.float16, tiles.block_q), causal=causal)

    def test_profiles_in_bfloat16(self):
        assert_only_rounding_is_lost(3, *profiled(64, torch.bfloat16))

    @both_halves
    @pytest.mark.parametrize("head_dim", [64, 128])
    def test_weights_above_one_do_not_overflow_large_values(self, head_dim, dtype):
        q, k, v = profiled(head_dim, dtype)
        out = flashtrio.attention(q, k, v.fill_(60000), scale=1.0, version=3)
        torch.testing.assert_close(out, v[:, : q.shape[1]], rtol=torch.finfo(dtype).eps, atol=0)

    @each_v3_tile
    def test_a_rows_bits_do_not_depend_on_the_other_rows(self, head_dim, causal, tiles):
        attend = partial(flashtrio.attention, causal=causal, scale=1.0, return_lse=True, version=3)
        with forward_with(tiles):
            assert_rows_are_independent(attend, torch.float16, head_dim)

    @both_kinds
    @pytest.mark.parametrize(("head_dim", "causal"), [(64, False), (128, True)])
    def test_profiles_in_fp8(self, kind, head_dim, causal):
        """Without the profiles that e4m3 cannot hold."""
        heads = [index for index, name in enumerate(NAMES) if "huge" not in name]
        argument, rounded = prepared(kind, *(x[:, :, heads].cpu() for x in profiled(head_dim, torch.float32)))
        options = {"causal": causal, "scale": 1.0}
        assert_as_rounding_explains(*flashtrio.attention_fp8(argument, return_lse=True, **options), *rounded, **options)

    def test_a_rows_bits_do_not_depend_on_the_other_rows_in_fp8(self):
        def attend(*tensors):
            narrow = [x.clamp(-448, 448).to(E4M3) for x in tensors]
            return flashtrio.attention_fp8(narrow, causal=True, scale=1.0, return_lse=True)

        assert_rows_are_independent(attend, torch.float32, 128)


def assert_rows_are_independent(attend, dtype, head_dim):
    """Every third query stays, among others that move their maxima at other times, or are NaN."""
    q, k, v = (x[:, :, ::3] for x in profiled(head_dim, dtype))
    others = -3 * q
    others[:, 1::16], others[:, ::3] = torch.nan, q[:, ::3]
    (out, lse), (out_among_others, lse_among_others) = attend(q, k, v), attend(others, k, v)
    assert torch.equal(out[:, ::3], out_among_others[:, ::3])
    assert torch.equal(lse[..., ::3], lse_among_others[..., ::3])
