"""The tensors of `attention_with_kvcache`, as the caller gave them."""

from typing import NamedTuple

from torch import Tensor


class Tensors(NamedTuple):
    k_cache: Tensor
    v_cache: Tensor
    q: Tensor
    k: Tensor | None
    v: Tensor | None
    qv: Tensor | None
    cache_seqlens: Tensor | None
    cache_starts: Tensor | None
    page_table: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_new: Tensor | None
    rotary_cos: Tensor | None
    rotary_sin: Tensor | None
    rotary_seqlens: Tensor | None
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    tree_mask: Tensor | None
    alibi_slopes: Tensor | None
    sinks: Tensor | None

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def capacity(self) -> int:
        return self.k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def shares_values(self) -> bool:
        """Whether v_cache is the leading channels of k_cache, as under MLA. The tensors must have addresses."""
        k, v = self.k_cache, self.v_cache
        return k.data_ptr() == v.data_ptr() and k.stride() == v.stride() and v.shape[3] <= k.shape[3]


def with_a_batch(x: Tensor) -> Tensor:
    """Packed tokens get a batch of 1."""
    return x[None] if x.ndim == 3 else x
