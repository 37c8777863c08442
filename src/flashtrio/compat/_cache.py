"""What the cache calls of flash-attn 2 and 3 share: how they name a sequence's keys."""

from typing import NamedTuple

from torch import Tensor

from ._arguments import check_axes, check_between, check_indices, integer


class Cache(NamedTuple):
    """As `attention_with_kvcache` takes it."""

    k: Tensor
    v: Tensor
    seqlens: Tensor | int
    starts: Tensor | None
    table: Tensor | None

    @property
    def capacity(self) -> int:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


def _has_axes(x: object, count: int) -> bool:
    return isinstance(x, Tensor) and x.ndim == count


def located(
    k: Tensor, v: Tensor, seqlens: Tensor | int | None, rows: Tensor | None, starts: Tensor | None,
    table: Tensor | None, table_name: str, q: Tensor, batch: int, appending: bool, spare_rows: bool = False,
) -> Cache:  # fmt: skip
    """From the caller's two caches, cache_seqlens, cache_batch_idx, cache_leftpad and table of pages.

    With `spare_rows`, a cache may have more rows than the batch uses. flash-attn 2 allows that, and FA3 does not.
    """
    # A server's usual call needs no translation, and the core's plan has its checks at no cost.
    if rows is None and starts is None and _has_axes(k, 4) and _has_axes(seqlens, 1) and _has_axes(table, 2):
        return Cache(k, v, seqlens, None, table)  # type: ignore[arg-type]
    check_axes("k_cache", k, "rows", "tokens", "kv_heads", "head_dim")
    check_axes("v_cache", v, *k.shape[:3], "head_dim")
    if table is not None:
        check_indices(table_name, table, q, batch if rows is None else "rows", "pages")
    if starts is not None:
        check_indices("cache_leftpad", starts, q, batch)
    if seqlens is None and appending:
        raise ValueError("new k and v need cache_seqlens, which says where they go")
    if isinstance(seqlens, Tensor) and seqlens.ndim > 0:
        check_indices("cache_seqlens", seqlens, q, batch)
    elif seqlens is None:
        seqlens = Cache(k, v, 0, starts, table).capacity
    elif isinstance(seqlens, (list, tuple)):
        raise TypeError(f"cache_seqlens must be an int or an int32 tensor, got {type(seqlens).__name__}")
    else:
        seqlens = integer("cache_seqlens", seqlens)

    if rows is not None:
        check_indices("cache_batch_idx", rows, q, batch)
        count = (k if table is None else table).shape[0]
        check_between("cache_batch_idx", rows, count - 1, f"the last row, {count - 1}")
        if table is None:
            table = rows[:, None]
        else:  # a row that does not exist gets pages that do not, which are never written
            nearest = rows.clamp(0, count - 1)
            table = table[nearest].masked_fill((rows != nearest)[:, None], -1)
            table = table[:1].expand_as(table) if rows.stride(0) == 0 else table  # which shows that appends collide
    elif table is None:
        if k.shape[0] < batch:
            raise ValueError(f"k_cache must have a row for each of the {batch} sequences, got {k.shape[0]}")
        if k.shape[0] > batch and not spare_rows:
            raise ValueError(
                f"k_cache has {k.shape[0]} rows for {batch} sequences. Give {table_name} if those are pages, "
                "or cache_batch_idx to pick rows"
            )
        if k.shape[0] > batch:
            k, v = k[:batch], v[:batch]
    return Cache(k, v, seqlens, starts, table)
