"""What v3's kernels share before they are compiled: features, head dims and a layout. Importing it needs no CUDA."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

HEAD_DIMS = (32, 64, 80, 96, 128, 192, 256, 384, 512)
WIDE_LIMIT = 256  # Above this head dim both passes run the sliced kernels.
# The widest head dim with each of the Extras. Wider kernels have neither the registers nor the shared memory.
WIDEST = {"mask": WIDE_LIMIT, "block_mask": WIDE_LIMIT, "mask_mod": WIDE_LIMIT, "bias": 128, "score_mod": 128}
MASK_BLOCK = 128  # A block mask with smaller blocks leaves most tiles partial.
ACCEPTED = range(16, 513, 8)  # Each runs on the next head dim above, and TMA pads it with zeros.
LATENT_DIMS = 64, 512  # MLA's: the channels that only K has, and those that it shares with V.
LOW_BITS_GROUP = 16  # channels


class Extras(NamedTuple):
    """Which of a mask tensor, a block mask, a bias and the two mods a call has, and how a kernel applies them."""

    mask: bool = False
    block_mask: bool = False
    mask_mod: str | None = None
    by_batch: bool = False  # The masks differ from one sequence to the next.
    by_head: bool = False
    sparse: bool = False  # The kernel walks the lists of cuda/tile_lists.cuh.
    stored_bits: bool = False  # Those hold the bits of each partial tile, so the kernel evaluates no mask.
    bias: torch.dtype | None = None
    tiled_bias: bool = False  # TMA loads it.
    score_mod: str | None = None
    trains: bool = False  # The backward adds up the gradients of what score_mod captures.

    @property
    def evaluates_masks(self) -> bool:
        return self.mask or self.block_mask or self.mask_mod is not None

    @property
    def has_masks(self) -> bool:
        return self.sparse or self.evaluates_masks

    @property
    def free_scores(self) -> bool:
        return self.bias is not None or self.score_mod is not None

    def masks_alone(self) -> "Extras":
        """For the kernel that makes the lists."""
        return Extras(self.mask, self.block_mask, self.mask_mod, stored_bits=self.stored_bits)

    def for_main_kernel(self) -> "Extras":
        """Without what that kernel does not read, so that it is compiled less often."""
        own = self._replace(by_batch=False, by_head=False)
        return own._replace(mask=False, block_mask=False, mask_mod=None) if self.stored_bits else own

    def constants(self) -> dict[str, bool]:
        return {
            "has_mask": self.mask, "has_block_mask": self.block_mask, "has_mask_mod": self.mask_mod is not None,
            "has_masks": self.has_masks, "sparse": self.sparse, "stored_bits": self.stored_bits,
            "free_scores": self.free_scores, "tiled_bias": self.tiled_bias,
            "loaded_bias": self.bias is not None and not self.tiled_bias, "has_score_mod": self.score_mod is not None,
            "trains": self.trains,
        }  # fmt: skip


NO_EXTRAS = Extras()


class Features(NamedTuple):
    """Each is a constant in the CUDA source, so a feature that is off costs nothing."""

    varlen: bool = False
    window: bool = False
    softcap: bool = False
    alibi: bool = False
    dropout: bool = False
    sinks: bool = False  # Only the forward applies them.
    row_max: bool = False  # The forward saves each row's exact maximum.
    extras: Extras = NO_EXTRAS

    def for_main_kernel(self) -> "Features":
        return self._replace(extras=self.extras.for_main_kernel())

    @property
    def modifies_scores(self) -> bool:
        return self.softcap or self.alibi

    @property
    def p_factors(self) -> int:
        """How many features make the P that the backward needs for dS differ from the P that it needs for dV."""
        return self.softcap + self.dropout


NO_FEATURES = Features()


@functools.cache
def widths(head_dim: int, value_dim: int) -> tuple[int, int | None]:
    """The head dim of the kernel that runs these, and its V's if that is another."""
    width = next(width for width in HEAD_DIMS if width >= max(head_dim, value_dim))
    return width, 128 if width == 192 and value_dim <= 128 else None


def row_bytes(head_dim: int) -> int:
    """In shared memory, where a row is whole slabs of 64 channels."""
    return -(-head_dim // 64) * 128


def low_bits_shape(out_shape: Sequence[int]) -> tuple[int, ...]:
    """v3 keeps O's low bits in the order of its registers, as int8 (batch, heads, groups, seqlen_q, LOW_BITS_GROUP).

    Of each group of 16 channels, the first of a row's four threads holds the channels 0, 1, 8 and 9, the second holds
    2, 3, 10 and 11, and so on. Each stores its four bytes as one word, so a warp writes 128 adjacent bytes.
    """
    batch, seqlen_q, heads, value_dim = out_shape
    return batch, heads, (value_dim + LOW_BITS_GROUP - 1) // LOW_BITS_GROUP, seqlen_q, LOW_BITS_GROUP


def low_bits_in_order(low_bits: Tensor, out: Tensor) -> Tensor:
    """A copy in the output's shape."""
    by_thread = low_bits.unflatten(4, (4, 2, 2))  # thread, half of the group, channel
    return by_thread.permute(0, 3, 1, 2, 5, 4, 6).flatten(3)[..., : out.shape[3]]
