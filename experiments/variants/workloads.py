"""This module gives the inputs of each feature, their useful FLOPs, and their check against float64."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashtrio.reference import exact_attention

from ..harness import benchmark
from ..harness.store import SEED

DTYPE = torch.bfloat16
HEAD_DIM = 128
WIDE_HEAD_DIM = 192
SEQUENCES = 16
FLEX_BLOCK = 128
DROPOUT = 0.1
# Gemma 2's cap of 50 would hardly change normal scores, so the check could not tell whether it was applied.
SOFTCAP = 5.0
# These names are stored in the results, where varlen is called "packed".
FEATURES = ("packed", "window", "softcap", "alibi", "sinks", "dropout", "192 with 128", "frozen bias", "trained bias")
HEAD_AXES = {"bias": 1, "sinks": 0, "alibi_slopes": 0}


class Shape(NamedTuple):
    batch: int = 2
    seqlen: int = 8192
    heads: int = 16


class Workload(NamedTuple):
    inputs: dict[str, Tensor]  # These get a gradient: q, k and v, then any bias or sinks.
    dout: Tensor
    options: dict[str, Any]  # These are the other arguments of flashtrio.attention.
    lengths: Sequence[int] = ()  # With varlen, sequences of these lengths lie end to end in a batch of 1.

    @property
    def bounds(self) -> list[int]:
        return list(itertools.accumulate(self.lengths or self.dout.shape[1:2], initial=0))

    @property
    def cu_seqlens(self) -> Tensor:
        """Rows of a batch count as sequences too."""
        lengths = [0, *(self.lengths or self.dout.shape[1:2] * len(self.dout))]
        return torch.tensor(lengths, device=self.dout.device).cumsum(0).int()

    @property
    def flops(self) -> float:
        """Count the FLOPs of forward + backward on visible pairs.

        Four matmuls run over K's head dim, and three over V's.
        """
        batch, seqlen, heads, value_dim = self.dout.shape
        if window := self.options.get("window"):
            pairs = seqlen * (window[0] + 1) - window[0] * (window[0] + 1) / 2
        else:
            pairs = sum(length**2 for length in self.lengths or [seqlen]) / (2 if self.options["causal"] else 1)
        return 2 * batch * heads * pairs * (4 * self.inputs["q"].shape[3] + 3 * value_dim)


def varlen_lengths(longest: int) -> list[int]:
    """Draw lengths uniformly from a sixteenth of `longest` up to `longest`.

    One is trimmed so that the total is a whole number of blocks, on which FlexAttention is fastest.
    """
    lengths = torch.randint(longest // 16, longest + 1, (SEQUENCES,), generator=torch.Generator().manual_seed(SEED))
    lengths[lengths.argmax()] -= lengths.sum() % FLEX_BLOCK
    return lengths.tolist()


def dense(shape: Shape, causal: bool, head_dim: int = HEAD_DIM) -> Workload:
    q, k, v, dout = (_normal(*shape, size) for size in (head_dim, head_dim, HEAD_DIM, HEAD_DIM))
    return Workload({"q": q, "k": k, "v": v}, dout, {"causal": causal})


def baseline(feature: str, causal: bool, shape: Shape) -> Workload:
    """Return the dense workload that the feature's rate is compared with.

    For a window it is causal attention at twice the window's length, where a query sees as many keys on average.
    """
    return dense(Shape(4 * shape.batch, shape.seqlen // 4, shape.heads) if feature == "window" else shape, causal)


def workload(feature: str, causal: bool, shape: Shape) -> Workload:
    _, seqlen, heads = shape
    if feature == "packed":
        lengths = varlen_lengths(seqlen)
        return dense(Shape(1, sum(lengths), heads), causal)._replace(lengths=lengths)
    work = dense(shape, causal, WIDE_HEAD_DIM if feature == "192 with 128" else HEAD_DIM)
    match feature:
        case "window":
            work.options["window"] = (seqlen // 8 - 1, 0)
        case "softcap":
            work.options["softcap"] = SOFTCAP
        case "alibi":
            work.options["alibi_slopes"] = 2 ** (-8 / heads * torch.arange(1, heads + 1, device=benchmark.DEVICE))
        case "sinks":  # They are large enough to take a good share of each row.
            work.inputs["sinks"] = _normal(heads).float() + math.log(seqlen)
        case "dropout":
            work.options["dropout_p"] = DROPOUT
        case "frozen bias":
            work.options["bias"] = _normal(1, heads, seqlen, seqlen)
        case "trained bias":
            work.inputs["bias"] = _normal(1, heads, seqlen, seqlen)
    return work


def _normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=DTYPE, device=benchmark.DEVICE)


def _last_head(name: str, x: Any) -> Any:
    return x.narrow(HEAD_AXES.get(name, 2), -1, 1) if isinstance(x, Tensor) else x


def checker(work: Workload) -> benchmark.Check:
    """Return a check of every gradient of the last head, in every sequence."""
    leaves = {name: _last_head(name, x).double().requires_grad_() for name, x in work.inputs.items()}
    options = {name: _last_head(name, x) for name, x in work.options.items()} | leaves
    q = options.pop("q")
    k = options.pop("k")
    v = options.pop("v")
    dropout_p = options.pop("dropout_p", 0.0)
    for row, span in itertools.product(range(len(q)), itertools.pairwise(work.bounds)):
        part = slice(row, row + 1), slice(*span)
        out: Any = exact_attention(q[part], k[part], v[part], **options)
        out.backward(_last_head("dout", work.dout)[part])

    def check(impl: str, gradients: Any) -> None:
        for (name, leaf), got in zip(leaves.items(), gradients, strict=True):
            # One head's sink is one sum, which may happen to cancel. All heads together give its usual size.
            size = got.square().mean().sqrt() if name == "sinks" else leaf.grad.norm()
            benchmark.judge(f"{impl} (d{name})", (_last_head(name, got) - leaf.grad).norm() / size, dropout_p)

    return check
