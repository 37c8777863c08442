"""In place of `flash_attn.layers.rotary`: rotary position embedding, in eager PyTorch. All is differentiable."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from ....api.checks import check_device, check_dtype
from ..._arguments import check_axes, flag, integer, split_heads
from ..._rotation import apply_rope, check_tables, paired, rotated, unpaired
from ..._tokens import places_of

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """A quarter turn: each pair of channels (a, b) becomes (-b, a)."""
    a, b = unpaired(x, interleaved)
    return paired(-b, a, interleaved)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """`apply_rotary_emb` in the inputs' own precision. The tables are (seqlen, pairs) or (batch, seqlen, pairs)."""
    if 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(f"cos must have at most {x.shape[-1] // 2} pairs, got shape {tuple(cos.shape)}")
    return apply_rope(x, cos.unsqueeze(-2), sin.unsqueeze(-2), interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate the first 2 * pairs channels of token t by row seqlen_offsets + t of the tables, computing in float32.

    Args:
        x: (batch, seqlen, heads, head_dim), or with `cu_seqlens` varlen sequences, (tokens, heads, head_dim).
        cos, sin: (places, pairs).
        interleaved: whether a pair is the channels 2c and 2c + 1, rather than c and c + pairs.
        seqlen_offsets: an int, or one integer for each sequence.
        max_seqlen: not needed here, as the lengths come from `cu_seqlens`.
    """
    inplace, result = flag("inplace", inplace), _rotated(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens)
    return _overwritten(x, result) if inplace else result


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate the queries and the keys in place. The keys may have tables of their own.

    qkv is (batch, seqlen, 3, heads, head_dim), or (batch, seqlen, num_heads_q + 2 * kv_heads, head_dim).
    """
    q, k, v = split_heads(qkv, num_heads_q)
    q = _rotated(q, cos, sin, interleaved, seqlen_offsets)
    k = _rotated(k, cos if cos_k is None else cos_k, sin if sin_k is None else sin_k, interleaved, seqlen_offsets)
    return _overwritten(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotate the keys of (batch, seqlen, 2, kv_heads, head_dim) in place."""
    check_axes("kv", kv, "batch", "seqlen", 2, "kv_heads", "head_dim")
    k, v = kv.unbind(2)
    return _overwritten(kv, torch.stack([_rotated(k, cos, sin, interleaved, seqlen_offsets), v], 2))


# In flash-attn these are autograd functions, and some models call their `apply`.
class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """Rotates the first `dim` channels of queries and keys in place, by tables that it builds and keeps.

    Pair c turns by base ** (-2c / dim) for each place. `scale_base` adds xPos, which makes a score decay with distance.
    Models subclass flash-attn's module and read its tables, so the private names here are the same as there.
    """

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else self._decay(device), persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor | None = None
        self._sin_cached: Tensor | None = None
        self._cos_k_cached: Tensor | None = None
        self._sin_k_cached: Tensor | None = None

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Returns qkv, as `apply_rotary_emb_qkv_` does. With `kv`, qkv holds only the queries, and both are returned.

        Offsets in a tensor are not read on the host, so with them `max_seqlen` says how many places the tables need.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(integer("max_seqlen", max_seqlen), qkv.device, qkv.dtype)
        cos, sin, cos_k, sin_k = self._cos_cached, self._sin_cached, self._cos_k_cached, self._sin_k_cached
        if cos is None or sin is None:
            raise ValueError("with seqlen_offset in a tensor, the first call needs max_seqlen to size the tables")
        if self.scale is None or cos_k is None or sin_k is None:
            cos_k, sin_k = cos, sin
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, cos, sin, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, cos_k, sin_k, self.interleaved, seqlen_offset)

    def _shares(self, device: torch.device | str | None) -> Tensor:
        """2c / dim for each pair c."""
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: torch.device | str | None = None) -> Tensor:
        return (self.base ** self._shares(device)).reciprocal()

    def _decay(self, device: torch.device | str | None) -> Tensor:
        return (self._shares(device) + 0.4) / 1.4

    def _update_cos_sin_cache(
        self, seqlen: int, device: torch.device | None = None, dtype: torch.dtype | None = None
    ) -> None:
        kept = self._cos_cached
        if kept is not None and seqlen <= self._seq_len_cached and (kept.device, kept.dtype) == (device, dtype):
            return
        # A model that was cast to 16 bits has rounded the buffers, and the places would multiply that error.
        rates = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        places = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = places * rates.to(places.device)
        waves, gain = torch.stack([angles.cos(), angles.sin()]), torch.ones_like(places)
        if self.scale_base is not None:
            gain = self._decay(device) ** ((places - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (waves / gain).to(dtype=dtype)
        self._cos_cached, self._sin_cached = (waves * gain).to(dtype=dtype)
        self._seq_len_cached = seqlen


def _rotated(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offsets: int | Tensor, bounds: Tensor | None = None
) -> Tensor:
    check_axes("x", x, *(("batch", "seqlen") if bounds is None else ("tokens",)), "heads", "head_dim")
    check_tables(("cos", "sin"), cos, sin, x)
    interleaved = flag("interleaved", interleaved)
    if bounds is not None:
        _check_integers("cu_seqlens", bounds, x, "batch + 1")
    batch = x.shape[0] if bounds is None else bounds.shape[0] - 1
    if isinstance(offsets, Tensor):
        _check_integers("seqlen_offsets", offsets, x, batch)
    else:
        offset = integer("seqlen_offsets", offsets)
        if bounds is None and offset + x.shape[1] > cos.shape[0]:
            raise ValueError(f"cos must have {offset + x.shape[1]} places for these tokens, got {cos.shape[0]}")
        offsets = torch.full((batch,), offset, device=x.device)

    if bounds is None:
        places = offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        return rotated(x, cos, sin, places, interleaved).to(x.dtype)
    own = places_of(bounds, x.shape[0])
    result = rotated(x, cos, sin, (own.position + own.spread(offsets)) * own.inside, interleaved)
    return torch.where(own.inside[:, None, None], result.to(x.dtype), x)


def _overwritten(x: Tensor, result: Tensor) -> Tensor:
    """`result`, after it has been written into `x`."""
    if not result.requires_grad:
        return x.copy_(result)
    if not torch.compiler.is_compiling():
        with contextlib.suppress(RuntimeError):
            return x.copy_(result)
    # Autograd refuses to record a write to a leaf, or to a view that `unbind` or `split` made. flash-attn takes both.
    x.data.copy_(result.detach())
    return result


def _check_integers(name: str, values: Tensor, x: Tensor, size: str | int) -> None:
    check_axes(name, values, size)
    check_dtype(name, values.dtype, (torch.int32, torch.int64))
    check_device(name, values, x)
