"""Block-sparse patterns."""

import operator
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .params import BlockLists

Device = torch.device | str | int | None
SMALLEST_BLOCK, LARGEST_BLOCK = 16, 2**16  # a matrix instruction takes 16 rows
MOST_BLOCKS = 2**15 - 1  # along one axis: the lists have 16 bits


class BlockMask:
    """Which blocks of queries attend to which blocks of keys. The kernels skip the tiles that hold none.

    Build it once and reuse it: it holds the lists that v1 and v2 walk, and from which v3 makes its own in each call.
    `a | b` and `a & b` combine two. It is not FlexAttention's BlockMask, which `compat.flex_attention` takes.

    Args:
        blocks: boolean, True where a block attends. Its last two axes are ceil(seqlen_q / block_size) and
            ceil(seqlen_k / block_size), and up to two before them broadcast to (batch, heads). It is copied.
        block_size: tokens in a block of queries or of keys, a power of two from 16 on.
    """

    def __init__(self, blocks: Tensor, block_size: int = 128) -> None:
        _check_block_size(block_size)
        if not isinstance(blocks, Tensor) or blocks.dtype != torch.bool or blocks.layout != torch.strided:
            got = f"a {blocks.layout} {blocks.dtype} one" if isinstance(blocks, Tensor) else type(blocks).__name__
            raise TypeError(f"blocks must be a dense torch.bool tensor, True where a block attends, got {got}")
        if not 2 <= blocks.ndim <= 4:
            raise ValueError(
                f"blocks must have shape ([[batch,] heads,] query blocks, key blocks), got {tuple(blocks.shape)}"
            )
        _check_block_count(max(blocks.shape[-2:]))
        self._blocks = blocks.clone()
        blocks = blocks[(None,) * (4 - blocks.ndim)]
        self._lists = BlockLists(_listed(blocks), _listed(blocks.mT), block_size)

    # [excerpt: butterfly pattern]
    @classmethod
    def butterfly(cls, seqlen: int, *, block_size: int = 128, device: Device = None) -> Self:
        """Block i attends to itself, and to each block whose index differs from i in one bit."""
        return cls._where(lambda i, j: (i ^ j) & ((i ^ j) - 1) == 0, seqlen, block_size, device)

    @classmethod
    def local(cls, seqlen: int, *, radius: int = 1, block_size: int = 128, device: Device = None) -> Self:
        """Each block attends to itself, and to `radius` blocks on either side."""
        _check_count("radius", radius)
        return cls._where(lambda i, j: (i - j).abs() <= min(radius, MOST_BLOCKS), seqlen, block_size, device)

    @classmethod
    def global_blocks(cls, seqlen: int, *, count: int = 1, block_size: int = 128, device: Device = None) -> Self:
        """The first `count` blocks attend to all, and all attend to them."""
        _check_count("count", count)
        return cls._where(lambda i, j: torch.minimum(i, j) < min(count, MOST_BLOCKS), seqlen, block_size, device)

    @property
    def blocks(self) -> Tensor:
        """A copy of the pattern."""
        return self._blocks.clone()

    @property
    def block_size(self) -> int:
        return self._lists.size

    def to(self, device: Device) -> Self:
        return type(self)(self._blocks.to(device), self.block_size)

    def __or__(self, other: "BlockMask") -> Self:
        return self._combined(operator.or_, other)

    def __and__(self, other: "BlockMask") -> Self:
        return self._combined(operator.and_, other)

    def __repr__(self) -> str:
        return f"BlockMask({tuple(self._blocks.shape)} blocks of {self.block_size} on {self._blocks.device})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A stored mask holds only the public arguments, so the lists' layout is free to change."""
        return type(self), (self._blocks, self.block_size)

    @classmethod
    def _where(cls, attends: Callable[[Tensor, Tensor], Tensor], seqlen: int, block_size: int, device: Device) -> Self:
        _check_count("seqlen", seqlen)
        _check_block_size(block_size)
        _check_block_count(count := -(-seqlen // block_size))
        index = torch.arange(count, dtype=torch.int16, device=device)
        return cls(attends(index[:, None], index), block_size)

    def _combined(self, combine: Callable[[Tensor, Tensor], Tensor], other: "BlockMask") -> Self:
        if not isinstance(other, BlockMask):
            return NotImplemented
        mine, theirs = self._blocks, other._blocks
        leading = zip(mine.shape[-3::-1], theirs.shape[-3::-1], strict=False)
        alike = (self.block_size, mine.shape[-2:], mine.device) == (other.block_size, theirs.shape[-2:], theirs.device)
        if not alike or any(a != b and 1 not in (a, b) for a, b in leading):
            raise ValueError(f"masks combine only if their blocks and devices match, got {self} and {other}")
        return type(self)(combine(mine, theirs), self.block_size)


def takes_block_size(block_size: int) -> bool:
    return SMALLEST_BLOCK <= block_size <= LARGEST_BLOCK and not block_size & (block_size - 1)


def _listed(blocks: Tensor) -> Tensor:
    """One half of `BlockLists`. Lines are padded to a multiple of 16, so Triton compiles once for every length."""
    count = blocks.shape[3]
    lists = blocks.new_zeros((*blocks.shape[:3], 2, count // 16 * 16 + 16), dtype=torch.int16)
    lists[..., 0, 1 : count + 1] = blocks.cumsum(3, dtype=torch.int16)
    lists[..., 1, :count] = (~blocks).to(torch.uint8).argsort(dim=3, stable=True)
    return lists


def _check_count(name: str, value: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if value < 0:
        raise ValueError(f"{name} must be at least 0, got {value}")


def _check_block_count(count: int) -> None:
    if count > MOST_BLOCKS:
        raise ValueError(f"a mask may have at most {MOST_BLOCKS} blocks along an axis, got {count}. Use larger blocks")


def _check_block_size(block_size: int) -> None:
    _check_count("block_size", block_size)
    if not takes_block_size(block_size):
        raise ValueError(
            f"block_size must be a power of two from {SMALLEST_BLOCK} to {LARGEST_BLOCK}, got {block_size}"
        )
