"""The backward's work tiles of keys: how many there are, and the dK and dV that they write."""

import functools

import torch
from torch import Tensor

from ..._torch import allocator
from ...jit import driver
from ...jit.compiler import Program
from ...jit.structs import packer
from .. import arguments
from ..arguments import Seqlens, TensorMaps, TileScheduler
from ..codegen import SHARED, program
from ..geometry import Geometry, new_layout
from ..launches import Launches
from . import schedule
from .workspace import FOLDER, Format

SUM_THREADS = 256

pack_scheduler = packer("BackwardTileScheduler", *SHARED)
pack_gradient = packer("Gradient", FOLDER, main="sum_terms.cu")
pack_sum = packer("Arguments", FOLDER, main="sum_terms.cu")


class KeyTiles:
    """TMA stores `stored_rows` rows of dK or dV at a time."""

    def __init__(self, geometry: Geometry, form: Format, stored_rows: int, deterministic: bool) -> None:
        block_k, seqlens = form.tiles.block_k, Seqlens(geometry)
        (batch, seqlen_k, kv_heads, head_dim), value_dim = geometry.k.shape, geometry.v.shape[3]
        extras = form.features.extras
        sms, varlen = arguments.processors(geometry.device), geometry.varlen_rows > 0
        self.m_blocks = m_blocks = seqlens.blocks(geometry.q.shape[1], form.tiles.block_q)
        n_blocks, group = seqlens.blocks(seqlen_k, block_k), geometry.q.shape[2] // kv_heads
        # A deterministic call must split in the same way whatever the batch size.
        work_tiles = (1 if deterministic else batch) * kv_heads * n_blocks
        # Only under a causal or a sparse mask do the work tiles of a head fall out of step.
        rows = geometry.q.shape[1] if (geometry.causal or extras.sparse) and not (varlen or geometry.window) else 0
        self.splits = 1
        if extras.by_head:
            self.splits = group
        elif not (varlen and deterministic):
            self.splits = schedule.group_splits(group, work_tiles, work_tiles // n_blocks, rows * head_dim, sms)
        self.heads_per_split, self.blocks_per_part = group // self.splits, m_blocks
        # In float16 the gradient of a part could overflow where the whole does not.
        if form.dtype == torch.bfloat16 and not (varlen or geometry.causal or deterministic or extras.sparse):
            self.blocks_per_part = schedule.blocks_per_part(m_blocks, work_tiles * self.splits, sms)
        parts = -(-m_blocks // self.blocks_per_part)
        self.per_head = parts * n_blocks
        self.groups = batch * kv_heads * self.splits  # cuda/dq_ring.cuh defines a group.
        spare_heads = schedule.spare_heads(self.heads_per_split * geometry.q.shape[1] * head_dim)
        self.scheduler = TileScheduler(
            geometry, kv_heads * self.splits, self.per_head, spare_heads, first_from_counter=True, sparse=extras.sparse
        )
        self._pack = functools.partial(
            pack_scheduler, num_m_blocks=m_blocks, num_parts=parts, blocks_per_part=self.blocks_per_part
        )

        self._terms = self.splits * parts  # Each counts as a head of dK and dV, until they are summed.
        shapes: list[tuple[int, ...]]
        shapes = [(batch, seqlen_k, kv_heads * self._terms, width) for width in (head_dim, value_dim)]
        self.dk_maps, self.dv_maps = (TensorMaps(new_layout(shape), stored_rows, varlen) for shape in shapes)
        if self._terms > 1:
            shapes += geometry.k.shape, geometry.v.shape
        self._allocators = [allocator(geometry.device, shape, form.dtype) for shape in shapes]

    def allocate(self) -> list[Tensor]:
        """The first two are the dK and dV that the work tiles write. The last two are the gradients, maybe the same."""
        return [new() for new in self._allocators]

    def arguments(self, x: Tensor, seqlens: bytes, stream: int, lists: bytes = b"") -> tuple[bytes, Tensor | None]:
        tiles, counter = self.scheduler.arguments(x, stream)
        return self._pack(tiles=tiles, seqlens=seqlens, lists=lists), counter

    def sum_terms(self, allocated: list[Tensor], launches: Launches) -> None:
        """It adds the launch that makes the gradients from what the work tiles wrote, unless those are the same."""
        dk, dv, *sums = allocated
        if not sums:
            return
        of_dk, of_dv = (
            pack_gradient(terms=x.data_ptr(), sum=total.data_ptr(), runs=total.numel() // 8, row_runs=x.shape[3] // 8)
            for x, total in zip((dk, dv), sums, strict=True)
        )
        blocks = -(-(sums[0].numel() + sums[1].numel()) // (8 * SUM_THREADS))
        kernel = _sum_kernel(dk.dtype, dk.get_device())
        launches.add(kernel, blocks, pack_sum(dk=of_dk, dv=of_dv, num_terms=self._terms))


def sum_program(dtype: torch.dtype) -> Program:
    """The kernel reads the head dims at run time, but its headers need one."""
    return program("sum_terms.cu", FOLDER, dtype, dtype, {"head_dim": 64})


@functools.cache
def _sum_kernel(dtype: torch.dtype, device: int) -> driver.Kernel:
    return driver.Kernel(sum_program(dtype), "v3_sum_terms", SUM_THREADS, 0)
