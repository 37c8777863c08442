"""What all of the backward's kernels share on the host: the workspace, and the preprocess that fills it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch import allocator
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import address, packer
from ...params import AttentionParams, Result
from ..arguments import Seqlens, low_bits_arguments, score_unit
from ..codegen import SHARED, matmuls, program
from ..config import NO_EXTRAS, NO_FEATURES, WIDE_LIMIT, Extras, Features
from ..geometry import Geometry, Layout
from ..launches import Launches
from .config import NARROW_LIMIT, TileConfig

FOLDER = "v3/backward/cuda"
PROGRESS_BYTES = 12  # The size of Progress in cuda/workspace.cuh.
SIDE_KERNELS = {"preprocess": "preprocess", "late_preprocess": "preprocess", "postprocess": "postprocess"}  # to sources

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
        free_scores = own_features.extras.free_scores
        separate_weights = (own_features.p_factors > 0 or free_scores) and head_dim <= NARROW_LIMIT
        layout = {
            "head_dim": head_dim, "block_q": tiles.block_q, "block_k": tiles.block_k, "pieces": tiles.pieces(head_dim),
            "piece_rows": tiles.piece_rows(head_dim), "threads_subtract": separate_weights or head_dim > WIDE_LIMIT,
            "causal": causal, "may_finish": may_finish, "recycles": False, "free_scores": free_scores,
        }  # fmt: skip
        base = program(main, FOLDER, dtype, dtype, layout | constants, features)
        header = f"namespace bfloat16 {{{matmuls(tiles.block_q, torch.bfloat16)}}}\n"
        return base._replace(files={**base.files, "wgmma_bfloat16.cuh": header})

    def for_side_kernels(self) -> "Format":
        """Without the details of the extras, which would each load those kernels again."""
        extras = Extras(bias=torch.float32) if self.features.extras.free_scores else NO_EXTRAS
        return self._replace(features=self.features._replace(extras=extras))

    def side_program(self, name: str, channels: int | None = None) -> Program:
        """`name` is one of SIDE_KERNELS. `channels` is the output's true head dim."""
        source = SIDE_KERNELS[name]
        # Fixing the constants that a kernel does not read saves compiling variants.
        unread = {} if self.features.varlen else {"causal": False, "may_finish": False}
        own = {"out_channels": channels or self.head_dim, "late": name != source}
        if source == "postprocess":
            own = {"threads_subtract": False, "free_scores": False}
        return self.program(f"{source}.cu", {**unread, **own}, Features(varlen=self.features.varlen))


@functools.cache
def side_kernel(name: str, form: Format, channels: int | None, device: int) -> driver.Kernel:
    runs = form.tiles.piece_rows(form.head_dim) // 16
    threads = {"preprocess": 256, "late_preprocess": 768, "postprocess": 32 * runs}[name]
    shared_bytes = 2048 * runs if name == "postprocess" else 0
    return driver.Kernel(form.side_program(name, channels), f"v3_{SIDE_KERNELS[name]}", threads, shared_bytes)


class Buffers(NamedTuple):
    """What the preprocess writes for the later kernels."""

    by_block: Tensor  # the LSE, delta and the semaphores, which the postprocess does not need
    dq_accum: Tensor
    bounds: Tensor | None
    delta: Tensor | None  # if there are sinks, or if a bias needs its gradient


class Filled(NamedTuple):
    """The arguments by which those kernels find it."""

    workspace: bytes
    seqlens: bytes
    preprocess: bytes  # The preprocess's own, which its late variant takes too.


class Shares(NamedTuple):
    """Arguments in cuda/preprocess.cu and Workspace in cuda/workspace.cuh explain these."""

    num_sums: int = 0
    own_sums: int = 0
    heads_per_group: int = 1
    late_heads: int = 0


class Workspace:
    def __init__(self, geometry: Geometry, dout: Layout, form: Format, shares: Shares) -> None:
        (batch, seqlen_q, heads, _), tiles, device = geometry.q.shape, form.tiles, geometry.device
        self.seqlens = Seqlens(geometry)
        m_blocks = self.seqlens.blocks(seqlen_q, tiles.block_q)
        self._blocks = (batch * heads - shares.late_heads) * m_blocks
        fields = 2 + form.features.extras.free_scores  # of LseDeltaFloat32
        # The arrays that have an entry for each m_block lie one after another in a single tensor.
        sizes = tiles.lse_delta_bytes, fields * 4 * tiles.block_q, PROGRESS_BYTES, 4 * tiles.pieces(form.head_dim)
        self._ends = [batch * heads * m_blocks * sum(sizes[:count]) for count in range(1, 5)]
        self._new_by_block = allocator(device, (self._ends[3],), torch.uint8)
        self._new_sums = allocator(device, (shares.num_sums, tiles.block_q, form.head_dim), torch.float32)
        self._preprocess = side_kernel("preprocess", form.for_side_kernels(), geometry.v.shape[3], device)
        self._pack_workspace = functools.partial(
            pack_workspace, num_heads=heads, num_m_blocks=m_blocks, num_sums=shares.num_sums
        )
        batch_stride, row_stride, head_stride = (stride // 8 for stride in dout.strides)
        self._pack = functools.partial(
            pack_preprocess, batch_stride=batch_stride, row_stride=row_stride, head_stride=head_stride,
            all_heads=batch * heads, late_heads=shares.late_heads, heads_per_group=shares.heads_per_group,
            own_sums=shares.own_sums,
        )  # fmt: skip

    def allocate(self, lse: Tensor, params: AttentionParams) -> Buffers:
        delta = torch.empty_like(lse) if params.sinks is not None or params.bias_gradient else None
        return Buffers(self._new_by_block(), self._new_sums(), self.seqlens.allocate(), delta)

    def fill(
        self, dout: Tensor, dlse: Tensor | None, result: Result, params: AttentionParams, buffers: Buffers,
        launches: Launches,
    ) -> Filled:  # fmt: skip
        """It adds the launch of the preprocess. The output in `result` must be contiguous and aligned."""
        by_block, dq_accum, bounds, delta = buffers
        seqlens = self.seqlens.arguments(params, bounds, launches)
        start = by_block.data_ptr()
        workspace = self._pack_workspace(
            lse_delta_operand=start, lse_delta_float32=start + self._ends[0], progress=start + self._ends[1],
            dq_semaphores=start + self._ends[2], dq_accum=dq_accum.data_ptr(),
        )  # fmt: skip
        out, lse = result.out, result.stats if params.changes_scores_freely else result.lse
        arguments = self._pack(
            workspace=workspace, seqlens=seqlens, low_bits=low_bits_arguments(result.low_bits), out=out.data_ptr(),
            dout=dout.data_ptr(), lse=lse.data_ptr(), dlse=address(dlse), deltas=address(delta),
            inverse_unit=1 / score_unit(params),
        )  # fmt: skip
        launches.add(self._preprocess, self._blocks, arguments)
        return Filled(workspace, seqlens, arguments)
