"""Packing the structs of cuda/paged_call.cuh that describe a cache. Each launch adds their addresses."""

from torch import Tensor

from ...cuda_common.addressing import divisor
from ...jit.structs import packer
from ...params import Cache
from ..codegen import SHARED

FOLDER = "v3/paged/cuda"
pack_sequences, pack_pages, pack_by_head = (packer(name, *SHARED, FOLDER) for name in ("Sequences", "Pages", "ByHead"))
# The paths of their pointers, in a struct that has the members `sequences` and `pages`.
TABLES = {name: f"sequences.{name}" for name in ("seqlens", "starts", "cu_seqlens_q", "cu_seqlens_new")}
TABLES["page_table"] = "pages.table"


def sequences_of(q: Tensor, k_cache: Tensor, cache: Cache, window: tuple[int, int] = (0, 0)) -> bytes:
    return pack_sequences(
        seqlens=0, starts=0, cu_seqlens_q=0, cu_seqlens_new=0, batch=cache.batch(q), seqlen=cache.seqlen,
        added=cache.added, seqlen_q=q.shape[1], capacity=cache.capacity(k_cache), left=window[0], right=window[1],
        chunk=cache.chunk, tree_nodes=0 if cache.tree_mask is None else cache.tree_mask.shape[2],
    )  # fmt: skip


def pages_of(k_cache: Tensor, cache: Cache) -> bytes:
    count, size = k_cache.shape[:2]
    return pack_pages(table=0, size=divisor(size), count=count, per_sequence=cache.capacity(k_cache) // size)


def by_head(x: Tensor | None) -> bytes:
    return b"" if x is None else pack_by_head(base=0, batch=x.stride(0), head=x.stride(1))
