"""Which masks, biases and mods an H100 runs in v3, and why it leaves the others to v2."""

import pytest
import torch
from support.backends import DEVICE
from support.checks import inputs

import flashtrio
from flashtrio.api import platform

SEQLEN = 256
IN_V3 = "forward: v3\nbackward: v3"
IN_V2 = "forward: v2\nbackward: v2\nnot v3: "


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(platform, "hopper_fault", lambda device: None)
    monkeypatch.setattr(platform, "triton_fault", lambda device: None)
    monkeypatch.setattr(platform, "triton_can_build", lambda: True)


def explain(head_dim=64, value_dim=None, **options):
    return flashtrio.explain(*inputs(SEQLEN, SEQLEN, head_dim, value_dim=value_dim), **options)


def bias(*shape, dtype=torch.float16, trained=False):
    return {"bias": torch.zeros(shape, dtype=dtype, device=DEVICE, requires_grad=trained)}


def blocks(size):
    return {"block_mask": flashtrio.BlockMask.local(SEQLEN, block_size=size, device=DEVICE)}


def halved(score, b, h, q_idx, kv_idx):
    return score / 2


FEATURES = {
    "mask": (256, lambda: {"mask": torch.ones(SEQLEN, dtype=torch.bool, device=DEVICE)}),
    "block_mask": (256, lambda: blocks(128)),
    "mask_mod": (256, lambda: {"mask_mod": lambda b, h, q_idx, kv_idx: (q_idx + kv_idx) % 2 == 0}),
    "bias": (128, lambda: bias(SEQLEN, SEQLEN)),
    "score_mod": (128, lambda: {"score_mod": halved}),
}


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_has_a_widest_head_dim(feature):
    widest, options = FEATURES[feature]
    reason = f"it takes no {feature} above head dim {widest}"
    assert explain(widest, **options()) == IN_V3
    for dims in ((widest + 8, 64), (64, widest + 8)):
        assert explain(*dims, **options()) == IN_V2 + reason
        with pytest.raises(ValueError, match=f"{reason}. Use version=2 or version='portable'$"):
            explain(*dims, version=3, **options())


OF_GRADIENT = "it is slow for the gradient of a bias that is not per pair"
SLOW = {
    "small blocks": (lambda: blocks(64), "its tiles are larger than blocks of 64"),
    "another dtype": (
        lambda: bias(SEQLEN, SEQLEN, dtype=torch.float32),
        "it is slow for a per-pair bias that is not in q's dtype",
    ),
    "trained by key": (lambda: bias(SEQLEN, trained=True), OF_GRADIENT),
    "trained by query under a mod": (lambda: bias(SEQLEN, 1, trained=True) | {"score_mod": halved}, OF_GRADIENT),
}
FAST = {
    "large blocks": lambda: blocks(256),
    "trained by pair": lambda: bias(SEQLEN, SEQLEN, trained=True),
    "fixed by key": lambda: bias(SEQLEN, dtype=torch.float32),
    "trained by query": lambda: bias(SEQLEN, 1, dtype=torch.float32, trained=True),
}


@pytest.mark.parametrize("name", SLOW)
def test_what_slows_v3_goes_to_v2_unless_v3_is_named_or_v2_cannot_run(name, monkeypatch):
    options, reason = SLOW[name]
    assert explain(**options()) == IN_V2 + reason
    assert explain(version=3, **options()) == IN_V3
    monkeypatch.setattr(platform, "triton_can_build", lambda: False)
    assert explain(**options()) == IN_V3


@pytest.mark.parametrize("name", FAST)
def test_the_rest_stays_in_v3(name):
    assert explain(**FAST[name]()) == IN_V3


@torch.no_grad()
def test_a_gradient_that_is_not_taken_slows_nothing():
    assert explain(**bias(SEQLEN, trained=True)) == IN_V3
