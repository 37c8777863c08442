"""Inputs on which any error in the backward's delta = rowsum(dO * O) shows in dQ."""

import torch

from flashtrio.reference import exact_attention, standard_attention

from .backends import DEVICE
from .checks import everything


def tied_keys(dtype, head_dim=64, seqlen=64, heads=1):
    """q, k, v and dO. Two keys tie at a logit of 16 and take almost all the weight.

    The output is then the mean of two 16-bit values, a little shrunk, so it often lies just short of a rounding tie.
    With V negative and dO positive those roundings all have one sign, and the keys' common part carries them into dQ.
    """
    q, k, v = torch.randn(3, 1, seqlen, heads, head_dim)
    q, k, v = 0.1 * q, 0.1 * k, -1 - v.abs()
    q[..., 0], k[..., 0] = head_dim**0.5, 0
    k[:, 5, :, 0] = 16
    k[:, -7] = k[:, 5]
    v[:, -7] = v[:, 5].unflatten(-1, (-1, 8)).roll(1, -1).flatten(-2)  # equal dP, so rounding dS adds no error
    return [x.to(DEVICE, dtype) for x in (q, k, v, torch.ones_like(v))]


def assert_dq_has_no_bias(dq, q, k, v, dout):
    """Along the keys' common part, the error may pass standard attention's by 2% of what a 16-bit O would cause."""
    exact = everything(exact_attention, q.double(), k.double(), v.double(), dout)
    rounding = ((exact["out"] - exact["out"].to(q.dtype)) * dout).sum(3)
    from_rounded_output = (16 * q.shape[3] ** -0.5 * rounding).abs().mean()
    standard = everything(standard_attention, q, k, v, dout)["dq"]
    ours, theirs = ((x.double() - exact["dq"])[..., 0].abs().mean() for x in (dq, standard))
    assert ours < theirs + from_rounded_output / 50
