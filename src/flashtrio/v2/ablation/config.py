"""The configs of cuda/warps.cu with what they cost in shared memory, and the inputs that the ablation takes."""

from enum import IntEnum
from typing import NamedTuple

from torch import Tensor


class Split(IntEnum):
    """What the warps of a thread block divide among them. cuda/warps.cu describes the three choices."""

    Q = 0
    K = 1
    K_ONCE = 2


class Traffic(NamedTuple):
    """Bytes to and from shared memory."""

    copied: int  # Q, K and V, from HBM or L2
    operands: int  # read for the tensor cores
    exchanged: int  # written and read between warps


class WarpTiles(NamedTuple):
    split: Split
    block_q: int
    block_k: int
    warps: int = 4
    hold_q: bool = False  # Q stays in registers, and is not read again at each step
    resident: int = 2  # thread blocks that an SM's registers must hold

    @property
    def of_a_warp(self) -> tuple[int, int]:
        """How many queries and keys one warp takes."""
        if self.split == Split.Q:
            return self.block_q // self.warps, self.block_k
        return self.block_q, self.block_k // self.warps

    def shared_bytes(self, head_dim: int) -> int:
        exchange = 0 if self.split == Split.Q else 4 * self.warps * self.block_q * (8 * self.warps + 1)
        return 2 * head_dim * (self.block_q + 2 * self.block_k) + exchange

    def traffic(self, head_dim: int, seqlen_q: int, seqlen_k: int) -> Traffic:
        """The traffic of one head, counted from the kernel's loops."""
        rows, keys = self.of_a_warp
        steps = seqlen_k // self.block_k
        row_bytes = 2 * head_dim
        copied = (self.block_q + 2 * seqlen_k) * row_bytes
        operands = self.warps * (rows * (1 if self.hold_q else steps) + 2 * keys * steps) * row_bytes
        # For each row, a warp writes one number and reads those of all warps. Its partial O is written and read once.
        statistic = 4 * self.warps * rows * (1 + self.warps)
        output = 2 * 4 * self.warps * rows * head_dim
        exchanges = {Split.Q: 0, Split.K: steps, Split.K_ONCE: 1}[self.split]
        exchanged = exchanges * (statistic + output) + (statistic if exchanges else 0)
        return Traffic(*(seqlen_q // self.block_q * count for count in (copied, operands, exchanged)))


HEAD_DIMS = (64, 128)
# These fit the 99 KB of shared memory that every card since Ampere has.
GENERAL = {
    (Split.Q, 64): WarpTiles(Split.Q, block_q=128, block_k=128),
    (Split.Q, 128): WarpTiles(Split.Q, block_q=128, block_k=64),
    (Split.K, 64): WarpTiles(Split.K, block_q=32, block_k=256, hold_q=True),
    (Split.K, 128): WarpTiles(Split.K, block_q=32, block_k=128),
    (Split.K_ONCE, 64): WarpTiles(Split.K_ONCE, block_q=64, block_k=128),
    (Split.K_ONCE, 128): WarpTiles(Split.K_ONCE, block_q=32, block_k=128),
}
# These were searched on an H100. Some spill a few registers, and still beat every config that does not.
HOPPER = GENERAL | {
    (Split.K, 64): WarpTiles(Split.K, block_q=64, block_k=256),
    (Split.K, 128): WarpTiles(Split.K, block_q=64, block_k=128),
    (Split.K_ONCE, 64): WarpTiles(Split.K_ONCE, block_q=32, block_k=256, hold_q=True),
    (Split.K_ONCE, 128): WarpTiles(Split.K_ONCE, block_q=32, block_k=64, warps=2, resident=4),
}


def check_inputs(q: Tensor, k: Tensor, v: Tensor, block_q: int, block_k: int) -> None:
    """The ablation's kernels do no masking, so lengths must be whole numbers of blocks."""
    if q.ndim != 4 or k.ndim != 4 or k.shape != v.shape or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q, k and v must be (batch, seqlen, heads, head_dim) and differ only in q's seqlen: {shapes}")
    if len({(x.dtype, x.device) for x in (q, k, v)}) > 1:
        raise ValueError("q, k and v must have one dtype and one device")
    if not q.numel() or not k.numel() or q.shape[1] % block_q or k.shape[1] % block_k:
        raise ValueError(
            f"this kernel takes whole blocks of {block_q} queries and {block_k} keys, at least one of each, "
            f"but q is {tuple(q.shape)} and k is {tuple(k.shape)}"
        )
