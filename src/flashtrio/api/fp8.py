"""The public functions of FP8."""

from dataclasses import dataclass
from functools import partial
from typing import Literal, overload

import torch
from torch import Tensor

from .._torch import in_functorch_grad, is_eager
from ..params import AttentionParams, Fp8, Version
from . import fp8_ops
from .checks import check_flag, check_scale
from .derivatives import apply
from .dispatch import needs_gradient, with_positive_scale
from .fp8_checks import check_call, check_e4m3, check_quantizable, expanded_descale
from .ops import TENSOR_SLOTS, flattened

SIGN_BIT = 0x80


@dataclass(frozen=True, eq=False, repr=False)
class QuantizedFP8:
    """What `quantize_fp8` returns and `attention_fp8` takes. Its layout is private, and it is no storage format."""

    _blocks: list[Tensor]  # the fields of v3.fp8.layout.Blocks
    _seqlen_q: int
    _seqlen_k: int
    _head_dim: int
    _dtype: torch.dtype


Inputs = QuantizedFP8 | tuple[Tensor, Tensor, Tensor]


def quantize_fp8(
    q: Tensor, k: Tensor, v: Tensor, *, block_scales: bool = True, rotate: bool = True, seed: int = 0
) -> QuantizedFP8:
    """Round Q, K and V to e4m3 for `attention_fp8`, on a Hopper GPU. A NaN or infinity becomes NaN.

    Args:
        q, k, v: as for `attention`, in float16 or bfloat16, with a head dim of at most 256.
        block_scales: one scale for each 128 tokens of each head. Otherwise one for each tensor, in a second pass.
        rotate: first multiply Q and K by one random orthogonal matrix. That keeps the scores and spreads outliers.
        seed: chooses the rotation. torch's generator is neither read nor advanced.

    Raises:
        TypeError, ValueError: for bad arguments, an input that needs a gradient, or another kind of device.
    """
    check_flag("block_scales", block_scales)
    check_flag("rotate", rotate)
    if isinstance(seed, bool) or not isinstance(seed, int):
        raise TypeError(f"seed must be an int, got {type(seed).__name__}")
    if not 0 <= seed < 2**63:
        raise ValueError(f"seed must be at least 0 and below 2**63, got {seed}")
    check_quantizable(q, k, v)
    return _quantize(q, k, v, block_scales, rotate, seed)


@overload
def attention_fp8(
    quantized: Inputs, *, causal: bool = ..., scale: float | None = ..., q_descale: Tensor | None = ...,
    k_descale: Tensor | None = ..., v_descale: Tensor | None = ..., return_lse: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention_fp8(
    quantized: Inputs, *, causal: bool = ..., scale: float | None = ..., q_descale: Tensor | None = ...,
    k_descale: Tensor | None = ..., v_descale: Tensor | None = ..., return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention_fp8(
    quantized: Inputs,
    *,
    causal: bool = False,
    scale: float | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The forward pass of attention on Hopper's FP8 tensor cores. Only `attention(fp8=...)` has a gradient.

    Args:
        quantized: what `quantize_fp8` returned, or a tuple (q, k, v) in torch.float8_e4m3fn, shaped as for `attention`.
        causal, scale, return_lse: as for `attention`.
        q_descale, k_descale, v_descale: with a tuple, what to multiply each tensor by; 1 unless given. They are
            float32, and broadcast to (batch, kv_heads). q's may also be (batch, heads).

    Returns:
        The output, (batch, seqlen_q, heads, head_dim): in the dtype that was quantised, or for a tuple in bfloat16.

    Raises:
        TypeError, ValueError: for bad arguments, an input that needs a gradient, or another kind of device.
    """
    check_flag("causal", causal)
    check_flag("return_lse", return_lse)
    check_scale(scale)
    descales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale}
    if isinstance(quantized, QuantizedFP8):
        if given := [name for name, descale in descales.items() if descale is not None]:
            raise ValueError(f"{given[0]} is for a tuple of e4m3 tensors: what quantize_fp8 returns has its own scales")
        out, lse = _attend(quantized, causal, scale)
    else:
        check_e4m3(quantized, descales)
        q, k, v = (x.view(torch.uint8) for x in quantized)
        q, scale = _with_sign_in_q(q, scale, q.shape[3])
        q_descale, k_descale, v_descale = (expanded_descale(descale, q.shape[0]) for descale in descales.values())
        tensors = q, k, v, q_descale, k_descale, v_descale
        run = fp8_ops.forward_plain if is_eager(*tensors) else fp8_ops.forward_plain_op
        out, lse = run(*tensors, scale, causal)
    return (out, lse) if return_lse else out


def quantize_and_attend(
    q: Tensor, k: Tensor, v: Tensor, mode: Fp8, params: AttentionParams, version: Version | None
) -> tuple[Tensor, Tensor, None]:
    """For `attention` and `attention_varlen` with `fp8`. They have checked what any call needs."""
    check_call(q, k, v, params, version)
    q, params = with_positive_scale(q, params._replace(kernel="v3"))
    if is_eager(q, k, v, *flattened(params, TENSOR_SLOTS)) and not needs_gradient(q, k, v, params):
        return *fp8_ops.attend(q, k, v, mode == "int8", params), None
    run = partial(apply, fp8_ops.TransformedAttention) if in_functorch_grad() else fp8_ops.attend_op
    return *run(q, k, v, mode == "int8", *flattened(params)), None  # type: ignore[return-value]


def _quantize(q: Tensor, k: Tensor, v: Tensor, block_scales: bool, rotate: bool, seed: int) -> QuantizedFP8:
    run = fp8_ops.quantize if is_eager(q, k, v) else fp8_ops.quantize_op
    return QuantizedFP8(run(q, k, v, block_scales, rotate, seed), q.shape[1], k.shape[1], q.shape[3], q.dtype)


def _attend(quantized: QuantizedFP8, causal: bool, scale: float | None) -> tuple[Tensor, Tensor]:
    q, *others = quantized._blocks
    q, scale = _with_sign_in_q(q, scale, quantized._head_dim)
    sizes = quantized._seqlen_q, quantized._seqlen_k, quantized._head_dim
    run = fp8_ops.forward_blocks if is_eager(q) else fp8_ops.forward_blocks_op  # one op made them all
    return run([q, *others], *sizes, quantized._dtype, scale, causal)


def _with_sign_in_q(q: Tensor, scale: float | None, head_dim: int) -> tuple[Tensor, float]:
    """The kernel takes no negative scale."""
    scale = head_dim**-0.5 if scale is None else float(scale)
    return q ^ SIGN_BIT if scale < 0 else q, abs(scale)
