"""v2's forward without masks or dropout, with two of the second paper's changes as switches.

LATE normalises O once, after the loop (section 3.1). PARALLEL gives each block of queries a program (section 3.2).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...triton_common.config import TileConfig, tile_width
from ...triton_common.memory import Head, Strided, by_pointer, by_tile, load_tile, store_tile
from ...triton_common.softmax import matmul, online_softmax
from ...triton_common.target import is_hopper
from ..config import forward_tiles
from .config import check_inputs


@triton.jit(do_not_specialize=["heads", "seqlen_q", "seqlen_k"])
def v2_loops(
    Q: Strided,
    K: Strided,
    V: Strided,
    Out: Strided,
    Lse: tl.tensor,
    scale: tl.tensor,
    heads: tl.tensor,
    seqlen_q: tl.tensor,
    seqlen_k: tl.tensor,
    LATE: tl.constexpr,
    PARALLEL: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    # A program takes one block of queries, or else all the blocks of a head in turn.
    blocks = seqlen_q // BLOCK_Q
    batch_head = tl.program_id(0) // blocks if PARALLEL else tl.program_id(0)
    q_head = Head(batch_head // heads, batch_head % heads, seqlen_q)
    kv_head = Head(batch_head // heads, batch_head % heads, seqlen_k)
    for m_block in range(1 if PARALLEL else blocks):
        row = (tl.program_id(0) % blocks if PARALLEL else m_block) * BLOCK_Q
        q = load_tile(Q, q_head, row, BLOCK_Q, WIDTH, HEAD_DIM)
        o = tl.zeros((BLOCK_Q, WIDTH), tl.float32)
        m = tl.full((BLOCK_Q,), float("-inf"), tl.float32)
        l = tl.zeros((BLOCK_Q,), tl.float32)

        # [excerpt: late normalisation]
        for col in range(0, seqlen_k, BLOCK_K):
            k = load_tile(K, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
            v = load_tile(V, kv_head, col, BLOCK_K, WIDTH, HEAD_DIM)
            p, m, rescale = online_softmax(matmul(q, k.T), m, scale)
            l_old = l * rescale
            l = l_old + tl.sum(p, 1)
            o = matmul(p, v, o * (rescale if LATE else l_old)[:, None])
            if not LATE:  # As in v1, O was multiplied by the old sum, and is now divided by the new one.
                o *= (1 / l)[:, None]
        if LATE:
            o *= (1 / l)[:, None]

        store_tile(Out, q_head, row, o, HEAD_DIM)
        tl.store(Lse + batch_head.to(tl.int64) * seqlen_q + row + tl.arange(0, BLOCK_Q), m * scale + tl.log(l))


def forward(
    q: Tensor, k: Tensor, v: Tensor, *, late: bool = True, parallel: bool = True, tiles: TileConfig | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the output and the LSE. The tiles are v2's unless they are given."""
    head_dim = q.shape[-1]
    if q.dtype not in (torch.float16, torch.bfloat16) or not 0 < head_dim <= 256:
        raise ValueError(f"the loop ablation takes 16-bit floats and head dims to 256, not {q.dtype} and {head_dim}")
    tiles = tiles or forward_tiles(head_dim, q.dtype, is_hopper(), False)
    check_inputs(q, k, v, tiles.block_q, tiles.block_k)
    batch, seqlen_q, heads, _ = q.shape
    out = q.new_empty(q.shape)
    lse = q.new_empty((batch, heads, seqlen_q), dtype=torch.float32)
    # In a loop, a store by TMA keeps shared memory to itself, and an SM would then hold one program fewer.
    target = by_tile(out, tiles.block_q) if parallel else by_pointer(out)
    v2_loops[(batch * heads * (seqlen_q // tiles.block_q if parallel else 1),)](
        by_tile(q, tiles.block_q), by_tile(k, tiles.block_k), by_tile(v, tiles.block_k), target,
        lse, head_dim**-0.5, heads, seqlen_q, k.shape[1],
        late, parallel, head_dim, tile_width(head_dim), tiles.block_q, tiles.block_k,
        num_warps=tiles.warps, num_stages=tiles.stages,
    )  # fmt: skip
    return out, lse
