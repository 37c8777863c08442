"""Compiling and launching cuda/append.cu."""

import functools

import torch
from torch import Tensor

from ..._torch import allocator, current_stream
from ...cuda_common.addressing import divisor, strided
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer, pointer_setter
from ...layout import has_aligned_rows
from ...params import E4M3, Cache, Rotary, Writer, output_dtype
from ..codegen import SHARED
from .launch import helper_program
from .records import FOLDER, TABLES, by_head, pages_of, sequences_of

THREADS, RUN = 256, 8  # As in cuda/append.cu, and so is the order of the dtypes.
DTYPES = torch.float16, torch.bfloat16, E4M3, torch.float32
pack_typed, pack_transfer, pack_arguments = (
    packer(name, *SHARED, FOLDER, main="append.cu") for name in ("Typed", "Transfer", "Arguments")
)
with_addresses = pointer_setter(
    "Arguments", *SHARED, FOLDER, main="append.cu", **TABLES, rotary_seqlens="rotary_seqlens", depths="depths",
    **{f"{name}_{end}": f"{name}.{end}.rows.base" for name in "qkv" for end in ("source", "target")},
    k_descale="k.descale.base", v_descale="v.descale.base", cos="cos.rows.base", sin="sin.rows.base",
)  # fmt: skip


def append_program() -> Program:
    return helper_program("append.cu", torch.float16)


@functools.cache
def _kernel(device: int) -> driver.Kernel:
    return driver.Kernel(append_program(), "v3_append", THREADS, 0)


def _typed(x: Tensor) -> bytes:
    return pack_typed(rows=strided(x), dtype=DTYPES.index(x.dtype))


def _transfer(source: Tensor | None, target: Tensor, descale: Tensor | None) -> bytes:
    if source is None:
        return b""
    _, _, heads, channels = source.shape
    ends = {"source": _typed(source), "target": _typed(target)}
    return pack_transfer(**ends, descale=by_head(descale), runs=divisor(channels // RUN), heads=heads)


def writer_for(
    q: Tensor, k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
) -> Writer | None:
    """For calls that differ from this one only in values and addresses. It is None if the kernel cannot take them."""
    tables = [] if rotary is None else [x[None, :, None] for x in rotary[:2]]
    moved = [k, k_cache, *([] if v is None else [v, v_cache]), *([q, *tables] if tables else [])]
    if not all(has_aligned_rows(x) and x.shape[3] % RUN == 0 and x.dtype in DTYPES for x in moved):
        return None

    device, query_tokens = q.get_device(), 0 if rotary is None else q.shape[0] * q.shape[1]
    new_q = allocator(device, tuple(q.shape), output_dtype(q.dtype))
    cos, sin = map(_typed, tables) if tables else (b"", b"")
    positions, pairs = (0, 0) if rotary is None else rotary.cos.shape
    layouts = pack_arguments(
        sequences=sequences_of(q, k_cache, cache), pages=pages_of(k_cache, cache),
        q=b"" if rotary is None else _transfer(q, new_q(), None), k=_transfer(k, k_cache, cache.k_descale),
        v=_transfer(v, v_cache, cache.v_descale), cos=cos, sin=sin, rotary_seqlens=0, depths=0, positions=positions,
        pair_runs=pairs // RUN, interleaved=bool(rotary and rotary.interleaved),
        same_place=bool(rotary and rotary.same_place), query_tokens=query_tokens,
    )  # fmt: skip
    kernel, pack, blocks = _kernel(device), with_addresses(layouts), query_tokens + k.shape[0] * k.shape[1]

    def append(
        q: Tensor, k: Tensor, v: Tensor | None, k_cache: Tensor, v_cache: Tensor, cache: Cache, rotary: Rotary | None
    ) -> Tensor:
        rotated, (cos, sin, first) = (q, (None, None, None)) if rotary is None else (new_q(), rotary[:3])
        arguments = pack(
            seqlens=address(cache.seqlens), starts=address(cache.starts), cu_seqlens_q=address(cache.cu_seqlens_q),
            cu_seqlens_new=address(cache.cu_seqlens_new), page_table=address(cache.page_table),
            rotary_seqlens=address(first), depths=address(cache.depths), q_source=q.data_ptr(),
            q_target=rotated.data_ptr(), k_source=k.data_ptr(), k_target=k_cache.data_ptr(), v_source=address(v),
            v_target=v_cache.data_ptr(), k_descale=address(cache.k_descale), v_descale=address(cache.v_descale),
            cos=address(cos), sin=address(sin),
        )  # fmt: skip
        if blocks:
            kernel.launch(blocks, arguments, current_stream(device))
        return rotated

    return append
