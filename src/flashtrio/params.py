"""The records that describe a call to a kernel, beside Q, K and V, and those that a kernel returns."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from .low_bits import low_bits_of

Version = Literal[1, 2, 3, "portable"]
Fp8 = bool | Literal["int8"]  # True is e4m3 throughout, and "int8" takes integers for Q and K.
Window = tuple[int | None, int | None]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]  # of score, b, h, q_idx and kv_idx
MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of b, h, q_idx and kv_idx
LEADING = 2  # A table of bounds has this many sequences before the caller's first, and as many after the last.
# What a call's mods may capture: tensors, the axes of one, and Python numbers of each type.
MOST_CAPTURED, MOST_AXES, MOST_NUMBERS = 12, 6, 48
E4M3, E4M3_MAX = torch.float8_e4m3fn, 448.0
DROPOUT_MULTIPLIER = 0x93D765DD  # from Steele and Vigna (2022). portable/dropout.py says how it is used


class BlockLists(NamedTuple):
    """A block mask, as loops walk it.

    Each tensor is contiguous int16 (batch or 1, heads or 1, lines, 2, width), with a line for each block of one axis.
    In a line, [0, i] counts the listed blocks of the other axis before block i, and [1, n] is the nth listed block.
    """

    keys: Tensor  # a line for each block of queries
    queries: Tensor  # a line for each block of keys
    size: int  # tokens in a block


class Varlen(NamedTuple):
    """Sequences of variable length, laid end to end in tensors with a batch of 1.

    Kernels never read the caller's cu_seqlens, which may be wrong, but a table of bounds made from them. In that table
    every token belongs to one sequence. The tokens before the first bound and after the last form four more sequences,
    each of only queries or only keys, so they get their zeros as any empty sequence does.

    A launch cannot know how many blocks the sequences need. It gives sequence s the slots from bounds[s] // block + s
    on, which leaves at most one of them without tokens. A kernel finds a slot's sequence by binary search.
    """

    cu_seqlens_q: Tensor  # contiguous int32 (batch + 1,)
    cu_seqlens_k: Tensor
    max_seqlen_q: int  # the caller's word, which may be too large. Only `portable` has a use for it
    max_seqlen_k: int

    @property
    def rows(self) -> int:
        """How many sequences the table has."""
        return self.cu_seqlens_q.shape[0] - 1 + 2 * LEADING

    def slots(self, tokens: int, block: int) -> int:
        return tokens // block + self.rows

    def bounds(self, tokens_q: int, tokens_k: int) -> Tensor:
        """int32 (2, rows + 1), for queries and keys. Each line rises from 0 to its number of tokens and never falls."""
        table = self.cu_seqlens_q.new_zeros(2, self.rows + 1)
        torch.clamp(self.cu_seqlens_q, 0, tokens_q, out=table[0, LEADING:-LEADING])
        torch.clamp(self.cu_seqlens_k, 0, tokens_k, out=table[1, LEADING:-LEADING])
        table[0, 1:2].copy_(table[0, 2:3]), table[0, -2:].fill_(tokens_q), table[1, -1:].fill_(tokens_k)
        return table.cummax(1).values


class AttentionParams(NamedTuple):
    """The options of one call. Query i stands at position p = i + seqlen_k - seqlen_q among the keys.

    api/checks.py builds it, api/dispatch.py completes it, and every kernel reads it. The schema of the torch.library
    ops is derived from these fields.
    """

    scale: float  # Kernels get it above zero, so they may mask and take the row maximum before they scale.
    causal: bool = False  # Kernels get True with any window, which then holds the whole rule.
    deterministic: bool = False  # Every sum must be taken in the same order from run to run.

    # The features. Each is None unless it is in use, and a kernel is refused unless it lists it in api/dispatch.py.
    bias: Tensor | None = None  # A float tensor with four axes, which broadcasts to (batch, heads, seqlen_q, seqlen_k).
    sinks: Tensor | None = None  # (heads,), in the LSE's dtype. The LSE and the row statistics include them.
    # The captured tensors that get a gradient, flattened and joined in the LSE's dtype. Kernels read their values from
    # `captured`, and return one gradient in this shape.
    trained: Tensor | None = None
    mask: Tensor | None = None  # A boolean tensor with the axes of a bias.
    block_mask: BlockLists | None = None
    window: tuple[Any, Any] | None = None  # (left, right). Kernels get two ints, of at most (seqlen_k, seqlen_q).
    softcap: float | None = None
    alibi_slopes: Tensor | None = None  # (batch or 1, heads), in the LSE's dtype.
    dropout_p: float | None = None  # The kept weights are multiplied by 1 / (1 - p), which is called the gain.
    varlen: Varlen | None = None
    score_mod: str | None = None  # The tapes of mods/translate.py.
    mask_mod: str | None = None
    return_max: bool | None = None  # The forward saves its row statistics, with the exact maximum in natural units.

    # What the two mods capture. None of the tensors has a gradient.
    captured: tuple[Tensor, ...] | None = None
    integers: list[int] | None = None
    reals: list[float] | None = None
    seed: Tensor | None = None  # Dropout's seed, one int64 on the device.
    bias_gradient: bool = False  # The backward computes it. A bias by row needs no kernel, unless a score_mod follows.
    # dispatch.select sets these four, which must stay last.
    kernel: str = "portable"  # A key of dispatch.KERNELS.
    may_decode: bool = False  # A call with few queries goes to the decoding kernel instead.
    saves_low_bits: bool = False  # The forward keeps O's low bits for a backward. It is set only for 16-bit inputs.
    applies_gain: bool = False  # The kernel applies dropout's gain. Otherwise it only drops, and its caller does that.

    @property
    def gain(self) -> float | None:
        """The factor by which the kernel multiplies O, if there is one."""
        return 1 / (1 - self.dropout_p) if self.applies_gain and self.dropout_p else None

    @property
    def changes_scores_freely(self) -> bool:
        """Whether a row's scores can be so huge that its LSE loses the sum. The backward then reads m and l."""
        return self.bias is not None or self.score_mod is not None

    @property
    def score_factor(self) -> float:
        """What takes q . k to natural units, or with a cap its tanh."""
        return self.softcap or self.scale

    @property
    def block_size(self) -> int | None:
        return None if self.block_mask is None else self.block_mask.size

    @property
    def drop_below(self) -> int:
        """A weight is dropped when its 31 random bits are below this number."""
        return min(round((self.dropout_p or 0) * 2**31), 2**31 - 1)


class Cache(NamedTuple):
    """Where the sequences lie in a KV cache, whose two tensors are (rows, page_size, kv_heads, head_dim).

    Without a page table, sequence b has row b as its one page. With one, its token t is at index t % page_size of row
    page_table[b, t // page_size]. Values on the device cannot be checked, so kernels make wrong ones harmless. A
    sequence gives NaN if it does not fit, starts outside its tokens, or reads a page outside the tensors, and nothing
    outside is touched. Tokens behind the window of every query are not read, so their pages may be anything.

    A sequence's queries are its last tokens. Packed queries, and packed new tokens, come with a batch of 1.
    """

    seqlens: Tensor | None = None  # contiguous int32 (batch,): the tokens held before this call
    starts: Tensor | None = None  # contiguous int32 (batch,): the tokens before these are padding, which seqlens counts
    page_table: Tensor | None = None  # contiguous int32 (batch, pages)
    cu_seqlens_q: Tensor | None = None  # contiguous int32 (batch + 1,), if the queries are packed
    cu_seqlens_new: Tensor | None = None  # the same for the new keys and values
    qv: Tensor | None = None  # in the output's shape: a second query, whose products with V join the scores
    q_descale: Tensor | None = None  # float32 (batch, kv_heads), with any strides: what an e4m3 number stands for
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    # Boolean, with q's first two axes and then contiguous columns: which of its sequence's queries a query sees. It
    # replaces the causal rule, except in a sequence that has more queries than there are columns.
    tree_mask: Tensor | None = None
    depths: Tensor | None = None  # contiguous int32, with q's first two axes: each query's position among the queries
    seqlen: int = 0  # of every sequence, if there is no `seqlens`
    added: int = 0  # by this call: to each sequence, or to all of them together if they are packed
    chunk: int = 0  # If above 0, a sequence's tokens form chunks of this many, and a query sees only its own.

    @property
    def is_plain(self) -> bool:
        """Whether all sequences have as many queries and new tokens, and `attention` has all the call's options."""
        extras = self.cu_seqlens_q, self.cu_seqlens_new, self.qv, self.tree_mask
        return all(x is None for x in extras) and not self.chunk

    def capacity(self, k_cache: Tensor) -> int:
        return k_cache.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    def window(self, q: Tensor, k_cache: Tensor, params: AttentionParams) -> tuple[int, int]:
        """The call's window. If it has none, this one is so wide that it hides only what `causal` does."""
        return params.window or (self.capacity(k_cache), 0 if params.causal else q.shape[1])

    def batch(self, q: Tensor) -> int:
        return q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1


class CacheOptions(NamedTuple):
    """The arguments of a call over a KV cache that are not tensors. The window must stay last."""

    seqlen: int  # cache_seqlens, if that is no tensor
    chunk: int | None
    rotary_interleaved: bool
    version: Version | None
    # These are also fields of AttentionParams.
    causal: bool
    scale: float | None
    softcap: float | None
    deterministic: bool
    window: Window | None


SHARED_OPTIONS = tuple(name for name in CacheOptions._fields if name in AttentionParams._fields)


class Spans(NamedTuple):
    """A run of tokens in each sequence. Both fields are (batch,)."""

    begins: Tensor
    ends: Tensor

    def slots(self, table: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
        """For each entry of the table, where the run begins and ends within that page."""
        first = torch.arange(table.shape[1], device=table.device) * page_size
        return (self.begins[:, None] - first).clamp(0, page_size), (self.ends[:, None] - first).clamp(0, page_size)

    def uses(self, table: Tensor, page_size: int) -> Tensor:
        """Which entries of the table hold some of these tokens."""
        begins, ends = self.slots(table, page_size)
        return begins < ends


class Rotary(NamedTuple):
    """RoPE. New key t is rotated by the angles of position seqlens + t, or in a tree by those of its depth.

    So is query t, unless `same_place` is set. Then every query is rotated as the first is. A token whose position is
    not in the tables becomes NaN.
    """

    cos: Tensor  # contiguous (positions, pairs), of any float dtype. Later channels stay as they are
    sin: Tensor
    seqlens: Tensor | None  # contiguous int32 (batch,), in the place of the cache's
    interleaved: bool  # a pair is the channels 2c and 2c + 1, and else c and c + pairs
    same_place: bool


# A prepared launch that reads a KV cache. It takes q, the two caches and the records, and returns the output and LSE.
Reader = Callable[[Tensor, Tensor, Tensor, AttentionParams, Cache], tuple[Tensor, Tensor]]
# One that writes it. It takes q, k, v, the two caches and the records, and returns q with RoPE applied.
Writer = Callable[[Tensor, Tensor, Tensor | None, Tensor, Tensor, Cache, Rotary | None], Tensor]


def as_bytes(x: Tensor) -> Tensor:
    """e4m3 as uint8, which every torch op and every card's Triton can handle."""
    return x.view(torch.uint8) if x.dtype == E4M3 else x


def output_dtype(dtype: torch.dtype) -> torch.dtype:
    """For queries of this dtype."""
    return torch.bfloat16 if dtype == E4M3 else dtype


class Result(NamedTuple):
    """What a forward pass returns and its backward pass reads. All are contiguous."""

    out: Tensor  # (batch, seqlen_q, heads, value_dim)
    lse: Tensor  # (batch, heads, seqlen_q)
    stats: Tensor  # (batch, heads, 2, seqlen_q): each row's maximum and sum, in its version's units. Or empty
    low_bits: Tensor | None = None  # int8, as low_bits.py defines them. In the output's shape, except from v3

    def rounded_to(self, dtype: torch.dtype, saves_low_bits: bool) -> "Result":
        """From a result whose output is still wide."""
        low_bits = low_bits_of(self.out, dtype) if saves_low_bits else None
        return Result(self.out.to(dtype), self.lse, self.stats, low_bits)


Forward = Callable[[Tensor, Tensor, Tensor, AttentionParams], Result]  # It takes q, k and v.


class Direction(NamedTuple):
    """A tangent for each differentiable input, in that input's shape. None stands for zeros."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None


# v3 may leave dQ as a function that allocates and finishes it. A caller can free the saved tensors before calling that.
DeferredDq = Tensor | Callable[[], Tensor]


def finished(dq: DeferredDq) -> Tensor:
    return dq if isinstance(dq, Tensor) else dq()


class Gradients(NamedTuple):
    dq: DeferredDq
    dk: Tensor
    dv: Tensor
    dbias: Tensor | None = None  # contiguous, in the bias's shape and dtype, if `bias_gradient`
    delta: Tensor | None = None  # rowsum(dO * O) - dLSE, in the LSE's shape and dtype, if there are sinks
    dtrained: Tensor | None = None  # in the shape and dtype of `trained`, if there is one


# It takes dO, dLSE, q, k and v.
Backward = Callable[[Tensor, Tensor | None, Tensor, Tensor, Tensor, Result, AttentionParams], Gradients]
