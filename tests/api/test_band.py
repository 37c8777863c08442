"""A mask_mod that is only a causal mask or a window runs as one."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, featured_versions
from support.checks import everything, inputs
from support.varlen import packed_inputs, varlen

import flashtrio
from flashtrio.api import dispatch

SEQLEN = 40
WINDOWS = {
    "i >= j": (None, 0),
    "j < i + 1": (None, 0),
    "i <= j": (0, None),
    "i - j < 8": (7, None),
    "(i >= j) & (i - j <= 8)": (8, 0),
    "(i - 3 <= j) & (j - 5 < i)": (3, 4),
    "(i - j).abs() <= 6": (6, 6),
    "(j - i + 2).abs() < 6": (7, 3),
    "(i - j < 9) & (i - j < 4) & (j <= i + 2)": (3, 2),
    "i.long() - j <= 5": (5, None),
    "i - j + i <= i + 5": (5, None),
}
OTHERS = [
    "i > j",  # The last key is unseen.
    "i - 2 >= j",
    "(i - j).abs() < 0",
    "(i - j).abs() > 3",
    "(i >= j) | (j < 4)",
    "(i >= j) & (j < 30)",
    "i + j < 30",
    "i + i >= j + j - 3",
    "i >= 2 * j",
    "i // 8 >= j // 8",
    "i - j <= h",
    "i - j <= 2.5",
    "i - j <= widths[b]",
    "i - j <= 2**30",
    "(i - j).to(torch.uint8) <= 5",
    "(i - j).abs() <= i",
]


def mod_of(source):
    return eval(f"lambda b, h, i, j: {source}", {"torch": torch, "widths": torch.tensor([3, 9], device=DEVICE)})


def spelled_out(source, seqlen_q=SEQLEN, seqlen_k=SEQLEN):
    indices = (torch.arange(size, device=DEVICE) for size in (2, 2, seqlen_q, seqlen_k))
    return mod_of(source)(*torch.meshgrid(*indices, indexing="ij"))


@pytest.fixture
def found(monkeypatch):
    """What `window_of` has returned."""
    windows, window_of = set(), dispatch.window_of
    monkeypatch.setattr(dispatch, "window_of", lambda *given: windows.add(x := window_of(*given)) or x)
    return windows


def assert_same_as_a_tensor(source, seqlen_q=SEQLEN, **options):
    q, k, v = inputs(seqlen_q, SEQLEN, 8, torch.float64)
    attend = partial(flashtrio.attention, **options)
    expected = everything(partial(attend, mask=spelled_out(source, seqlen_q)), q, k, v, q)
    torch.testing.assert_close(everything(partial(attend, mask_mod=mod_of(source)), q, k, v, q), expected)


@pytest.mark.parametrize("source", [*WINDOWS, *OTHERS])
def test_which_masks_are_windows(source, found):
    assert_same_as_a_tensor(source)
    assert found == {WINDOWS.get(source)}


@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (2, 9)}, {"window": (None, 1)}, {"window": (9, None)}], ids=str
)
@pytest.mark.parametrize("source", ["(i - j).abs() <= 6", "i <= j", "(i - j).abs() <= 99"])
def test_the_calls_own_window_holds_too(source, options):
    assert_same_as_a_tensor(source, **options)


def test_the_window_follows_a_captured_number(found):
    for width in (3, 11, -1):
        assert_same_as_a_tensor(f"(i >= j) & (i - j <= {width})")
    assert found == {(3, 0), (11, 0), None}


@pytest.mark.parametrize("seqlen_q", [SEQLEN - 9, SEQLEN + 9])
def test_unequal_lengths_keep_the_mod(seqlen_q, found):
    """A mod counts from the top left, and a window from the bottom right."""
    assert_same_as_a_tensor("i >= j", seqlen_q)
    assert not found


def test_packed_sequences_keep_the_mod(found):
    """Their totals may be equal when their lengths are not."""
    varlen([0, 10, 40], [0, 30, 40], mask_mod=mod_of("i >= j"), version="portable")(*packed_inputs(40, 40))
    assert not found


@featured_versions
def test_a_kernel_gets_the_window_and_no_mod(version):
    q, k, v = inputs(SEQLEN, SEQLEN, batch=1, heads=1)
    attend = partial(flashtrio.attention, version=version)
    expected = everything(partial(attend, window=(8, 0)), q, k, v, q)
    with mock.patch.object(dispatch, "_gradients", wraps=dispatch._gradients) as backward:
        got = everything(partial(attend, mask_mod=mod_of("(i >= j) & (i - j <= 8)")), q, k, v, q)
    params = backward.call_args.args[-1]
    assert (params.mask_mod, params.window) == (None, (8, 0))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
