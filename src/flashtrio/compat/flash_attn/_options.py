"""The options that all of flash-attn 2's functions without a cache share."""

from typing import Any

from torch import Tensor

from ...api.checks import refuse_tangent
from .._arguments import cap, flag, number, window

FIXED_SLOPES = "alibi_slopes has no gradient. Detach it, or pass the penalties to flashtrio.attention as a bias"


def options_of(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
    probs_name: str = "return_attn_probs",
) -> tuple[dict[str, Any], bool]:
    """The keywords of `attention`, and whether the caller wants the LSE."""
    return_lse, dropout_p = flag(probs_name, return_attn_probs), number(dropout_p)
    if return_lse and dropout_p != 0:
        raise NotImplementedError(
            f"{probs_name}=True with dropout_p={dropout_p} asks for S_dmask, all the weights, which no kernel "
            "here stores. For the LSE with dropout, call flashtrio.attention or attention_varlen with return_lse=True"
        )
    slopes = alibi_slopes
    if isinstance(slopes, Tensor):
        refuse_tangent("alibi_slopes", slopes)
        slopes = slopes.detach()
    return {
        "dropout_p": dropout_p, "scale": number(scale), "causal": flag("causal", causal), "window": window(window_size),
        "softcap": cap(softcap), "alibi_slopes": slopes, "deterministic": flag("deterministic", deterministic),
    }, return_lse  # fmt: skip
