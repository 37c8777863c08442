"""These are the attentions that can be swapped into one transformers model."""

import functools
from functools import partial
from typing import Any

from torch import Tensor, autograd
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from flashtrio.compat.transformers import register
from flashtrio.reference import standard_attention

from ..harness.baselines import Attend

OURS: dict[str, Any] = {"v1": 1, "v2": 2, "v3": 3}
NONE = "none"  # With no attention, a step times the rest of the model, which no attention can speed up.
RECOMPUTED = {"standard": "standard-recomputed"}
# Each attention raises this exception when it refuses a card or a call.
REFUSALS = dict.fromkeys(OURS, ValueError) | dict.fromkeys(("cudnn", "efficient"), RuntimeError)


def _megatron(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    from .megatron import attention  # The import is late, so that stored results can be drawn without Triton.

    return attention(q, k, v, **options)


def _sdpa(backend: SDPBackend, *qkv: Tensor, causal: bool, mask: Tensor | None, **options: Any) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(backend):
        return scaled_dot_product_attention(q, k, v, mask, is_causal=causal, **options).transpose(1, 2)


class _PassThrough(autograd.Function):
    """This stand-in for attention returns v. It gives q and k a gradient too, so that their projections still work."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return v.view_as(v)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return dout, dout, dout


BASELINES: dict[str, Attend] = {
    "standard": standard_attention,
    RECOMPUTED["standard"]: partial(checkpoint, standard_attention, use_reentrant=False),
    "megatron": _megatron,
    "cudnn": partial(_sdpa, SDPBackend.CUDNN_ATTENTION),
    "efficient": partial(_sdpa, SDPBackend.EFFICIENT_ATTENTION),
    NONE: lambda q, k, v, **_: _PassThrough.apply(q, k, v),
}


def _layer(
    name: str, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, *, dropout: float, scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return BASELINES[name](q, k, v, causal=module.is_causal, scale=scaling, mask=mask, dropout_p=dropout), None


def _key_mask(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
    """Return one flag for each key, as our kernels get it. transformers would give SDPA one for each score."""
    return None if attention_mask is None else attention_mask[:, None, None]


@functools.cache
def _registered(name: str) -> str:
    from transformers import AttentionInterface, AttentionMaskInterface

    implementation = f"timed-{name}"
    if name in OURS:
        register(implementation, version=OURS[name])
    else:
        AttentionInterface.register(implementation, partial(_layer, name))
        AttentionMaskInterface.register(implementation, _key_mask)
    return implementation


def use(model: Any, name: str) -> None:
    """Swap the attention of every layer. "eager" is the model's own."""
    model.config._attn_implementation = name if name == "eager" else _registered(name)
