"""What all of the backward's kernels share on the host: the workspace, and the preprocess that fills it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer
from ...params import AttentionParams, Result
from ..arguments import Seqlens, low_bits_arguments, score_unit
from ..codegen import SHARED, matmuls, program
from ..config import NO_FEATURES, WIDE_LIMIT, Features
from ..geometry import Geometry, Layout, addressable
from .config import NARROW_LIMIT, TileConfig

FOLDER = "v3/backward/cuda"
PREPROCESS_THREADS = 256

pack_workspace = packer("Workspace", *SHARED, FOLDER)
pack_preprocess = packer("Arguments", *SHARED, FOLDER, main="preprocess.cu")


class Format(NamedTuple):
    """All that decides how the workspace is laid out and used, and so has to agree among the kernels."""

    dtype: torch.dtype
    head_dim: int
    tiles: TileConfig
    features: Features = NO_FEATURES
    causal: bool = False
    may_finish: bool = False  # A work tile may hold all of a sequence's keys, and then stores dQ itself.

    def program(self, main: str, constants: dict[str, int], features: Features) -> Program:
        """Adds the matmuls that subtract the LSE and delta, which are in bfloat16 whatever the dtype."""
        dtype, head_dim, tiles, own_features, causal, may_finish = self
        separate_weights = own_features.p_factors > 0 and head_dim <= NARROW_LIMIT
        layout = {
            "head_dim": head_dim, "block_q": tiles.block_q, "block_k": tiles.block_k, "pieces": tiles.pieces(head_dim),
            "piece_rows": tiles.piece_rows(head_dim), "threads_subtract": separate_weights or head_dim > WIDE_LIMIT,
            "causal": causal, "may_finish": may_finish, "recycles": False,
        }  # fmt: skip
        base = program(main, FOLDER, dtype, dtype, layout | constants, features)
        header = f"namespace bfloat16 {{{matmuls(tiles.block_q, torch.bfloat16)}}}\n"
        return base._replace(files={**base.files, "wgmma_bfloat16.cuh": header})

    def side_program(self, name: str, channels: int | None = None) -> Program:
        """`name` is "preprocess" or "postprocess". `channels` is the output's true head dim."""
        # Fixing the constants that a kernel does not read saves compiling variants.
        unread = {} if self.features.varlen else {"causal": False, "may_finish": False}
        own = {"out_channels": channels or self.head_dim} if name == "preprocess" else {"threads_subtract": False}
        return self.program(f"{name}.cu", {**unread, **own}, Features(varlen=self.features.varlen))


@functools.cache
def side_kernel(name: str, form: Format, channels: int | None, device: int) -> driver.Kernel:
    threads, shared_bytes = (PREPROCESS_THREADS, 0) if name == "preprocess" else (128, 4 * 2048)
    return driver.Kernel(form.side_program(name, channels), f"v3_{name}", threads, shared_bytes)


class Prepared(NamedTuple):
    """What the preprocess has left for the later kernels. They read the tensors, which must outlive their launches."""

    workspace: bytes
    seqlens: bytes
    delta: Tensor | None  # if there are sinks
    by_block: Tensor  # the LSE, delta and the semaphores, which the postprocess does not need
    others: tuple[Tensor | None, ...]


class Workspace:
    def __init__(self, geometry: Geometry, dout: Layout, form: Format) -> None:
        (batch, seqlen_q, self.heads, _), tiles = geometry.q.shape, form.tiles
        self.seqlens = Seqlens(geometry)
        self.m_blocks = self.seqlens.blocks(seqlen_q, tiles.block_q)
        self.all_m_blocks = batch * self.heads * self.m_blocks
        self._sums_shape = tiles.block_q, form.head_dim
        # The arrays that have an entry for each m_block lie one after another in a single tensor.
        sizes = tiles.lse_delta_bytes, 8 * tiles.block_q, 8, 4 * tiles.pieces(form.head_dim)
        self._ends = [self.all_m_blocks * sum(sizes[:count]) for count in range(1, 5)]
        self._preprocess = side_kernel("preprocess", form, geometry.v.shape[3], geometry.device)
        batch_stride, row_stride, head_stride = (stride // 8 for stride in dout.strides)
        self._pack = functools.partial(
            pack_preprocess, batch_stride=batch_stride, row_stride=row_stride, head_stride=head_stride
        )

    def fill(
        self, dout: Tensor, dlse: Tensor | None, result: Result, params: AttentionParams, num_sums: int, stream: int
    ) -> Prepared:
        """The workspace gets room for the sums of dQ of `num_sums` m_blocks."""
        seqlens, bounds = self.seqlens.arguments(params, stream)
        by_block = dout.new_empty(self._ends[3], dtype=torch.uint8)
        dq_accum = dout.new_empty(num_sums, *self._sums_shape, dtype=torch.float32) if num_sums else None
        start = by_block.data_ptr()
        workspace = pack_workspace(
            lse_delta_operand=start, lse_delta_float32=start + self._ends[0], progress=start + self._ends[1],
            dq_semaphores=start + self._ends[2], dq_accum=address(dq_accum), num_heads=self.heads,
            num_m_blocks=self.m_blocks, num_sums=num_sums,
        )  # fmt: skip
        out = addressable(result.out.contiguous())[0]
        delta = None if params.sinks is None else torch.empty_like(result.lse)
        arguments = self._pack(
            workspace=workspace, seqlens=seqlens, low_bits=low_bits_arguments(result.low_bits), out=out.data_ptr(),
            dout=dout.data_ptr(), lse=result.lse.data_ptr(), dlse=address(dlse), deltas=address(delta),
            inverse_unit=1 / score_unit(params),
        )  # fmt: skip
        self._preprocess.launch(self.all_m_blocks, arguments, stream)
        return Prepared(workspace, seqlens, delta, by_block, (bounds, dq_accum))
