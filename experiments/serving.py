"""This experiment times a server's batches over a paged KV cache, beside the official FA3.

The FA3 that is installed must have been built with paging, splits, packed GQA, FP8 and head dims 64/512.
"""

import itertools
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

import flashtrio
from flashtrio.reference import exact_attention

from .harness import benchmark
from .harness.baselines import UnavailableError
from .harness.store import Experiment, Row
from .harness.timer import Call
from .report.findings import by_impl

CHECKED_QUERIES = 16
FA3_FP8_TOLERANCE = 0.1  # FA3 also rounds the weights to e4m3.
OURS, DETERMINISTIC = "ours", "ours deterministic"


class Batch(NamedTuple):
    lengths: list[int]  # These count the queries' own tokens.
    queries: int | list[int] = 1  # A list means packed queries.
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    latent: int = 0  # In MLA, this many more channels serve as both K and V.
    page_size: int = 16
    dtype: torch.dtype = torch.bfloat16

    @property
    def counts(self) -> list[int]:
        return (
            [self.queries] * len(self.lengths) if isinstance(self.queries, int) else self.queries[: len(self.lengths)]
        )

    @property
    def channels(self) -> int:
        return self.head_dim + (self.latent or self.head_dim)

    @property
    def flops(self) -> float:
        pairs = sum(m * (2 * n - m + 1) / 2 for m, n in zip(self.counts, self.lengths, strict=True))
        return 2 * pairs * self.heads * (self.channels + self.latent)

    @property
    def cache_bytes(self) -> int:
        return sum(self.lengths) * self.kv_heads * self.channels * self.dtype.itemsize


def ragged(count: int, median: int, longest: int) -> list[int]:
    """Return lengths whose logarithm is normal."""
    draw = random.Random(0)
    return [min(math.ceil(median * math.exp(draw.gauss(0, 1))), longest) for _ in range(count)]


MLA: dict[str, Any] = {"kv_heads": 1, "head_dim": 64, "latent": 512, "page_size": 64}
BATCHES = {
    "even lengths": Batch([4096] * 64),
    "ragged lengths": Batch(ragged(64, 2000, 32768)),
    "ragged, pages of 1": Batch(ragged(64, 2000, 32768), page_size=1),
    "one long sequence": Batch([65536] + [512] * 63),
    "one KV head": Batch(ragged(32, 4000, 32768), heads=8, kv_heads=1),
    "four queries each": Batch([4096] * 32, 4, heads=64),
    "a chunk of a prompt": Batch([16384], 2048),
    "prefill and decoding": Batch([4096, 1024, *ragged(62, 2000, 16384)], [1024, 512] + [1] * 62),
    "FP8 cache": Batch([4096] * 64, dtype=torch.float8_e4m3fn),
    "MLA, 128 heads": Batch([4096] * 64, heads=128, **MLA),
    "MLA, 16 heads": Batch(ragged(64, 4000, 16384), heads=16, **MLA),
}


def arguments(batch: Batch, device: str, fill: Callable[..., Tensor] = torch.randn) -> dict[str, Any]:
    """Return the arguments of `attention_with_kvcache`. Pages are shuffled over the whole cache."""

    def values(*shape: int) -> Tensor:
        return fill(shape, dtype=torch.bfloat16, device=device).to(batch.dtype)

    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    pages = [-(-length // batch.page_size) for length in batch.lengths]
    own_pages = torch.randperm(sum(pages), device=device).int().split(pages)
    table = torch.nn.utils.rnn.pad_sequence(list(own_pages), batch_first=True)
    named: dict[str, Any] = {"cache_seqlens": ints(batch.lengths), "page_table": table, "causal": True}
    tokens = [len(pages), batch.queries] if isinstance(batch.queries, int) else [sum(batch.counts)]
    if len(tokens) == 1:
        named["cu_seqlens_q"] = ints([0, *itertools.accumulate(batch.counts)])
    named["q"] = values(*tokens, batch.heads, batch.head_dim)
    cache = partial(values, sum(pages), batch.page_size, batch.kv_heads)
    if not batch.latent:
        return named | {"k_cache": cache(batch.head_dim), "v_cache": cache(batch.head_dim)}
    v_cache, k_cache = cache(batch.channels).split([batch.latent, batch.head_dim], 3)
    return named | {"k_cache": k_cache, "v_cache": v_cache, "qv": values(*tokens, batch.heads, batch.latent)}


def official(batch: Batch, named: dict[str, Any]) -> Call:
    """FA3 divides the work in a kernel of its own. A server runs that once for all layers, so it is not timed."""
    try:
        from flash_attn_interface import flash_attn_with_kvcache, get_scheduler_metadata
    except ImportError as error:
        raise UnavailableError("flash_attn_interface cannot be imported") from error
    longest, capacity = max(batch.counts), named["page_table"].shape[1] * batch.page_size
    schedule = get_scheduler_metadata(
        len(batch.lengths), longest, capacity, batch.heads, batch.kv_heads, batch.head_dim, named["cache_seqlens"],
        qkv_dtype=batch.dtype, headdim_v=batch.latent or batch.head_dim, cu_seqlens_q=named.get("cu_seqlens_q"),
        page_size=batch.page_size, causal=True,
    )  # fmt: skip
    packed = {"max_seqlen_q": longest} if "cu_seqlens_q" in named else {}
    return partial(flash_attn_with_kvcache, **named, **packed, scheduler_metadata=schedule)


def checker(batch: Batch, named: dict[str, Any]) -> benchmark.Check:
    """Return a check of the first sequence's last queries against float64."""
    rows = slice(max(batch.counts[0] - CHECKED_QUERIES, 0), batch.counts[0])
    token = torch.arange(batch.lengths[0], device=named["q"].device)
    slots = named["page_table"][0, token // batch.page_size].long(), token % batch.page_size

    def own(x: Tensor) -> Tensor:
        return x.flatten(0, -3)[None, rows].double()

    q, (k, v) = own(named["q"]), (named[name][slots][None].double() for name in ("k_cache", "v_cache"))
    if batch.latent:
        q, k = torch.cat([q, own(named["qv"])], 3), torch.cat([k, v], 3)
    exact = exact_attention(q, k, v, causal=True)
    assert isinstance(exact, Tensor)

    def check(name: str, out: Tensor) -> None:
        error = (own(out) - exact).norm() / exact.norm()
        if not (name == "fa3" and batch.dtype.itemsize == 1 and error < FA3_FP8_TOLERANCE):
            benchmark.judge(name, error)

    return check


def measure(batch: str) -> list[Row]:
    shape = BATCHES[batch]
    named = arguments(shape, benchmark.DEVICE)
    prepares: dict[str, Callable[[], Call]] = {
        OURS: lambda: partial(flashtrio.attention_with_kvcache, **named),
        DETERMINISTIC: lambda: partial(flashtrio.attention_with_kvcache, **named, deterministic=True),
        "fa3": partial(official, shape, named),
    }
    check = checker(shape, named)
    rows = benchmark.run_entries({name: benchmark.Entry(each, check, shape.flops) for name, each in prepares.items()})
    return [row | {"cache_bytes": shape.cache_bytes} for row in rows]


def standings(table: pd.DataFrame) -> pd.DataFrame:
    """Return the times and our rates for each batch. A ratio above 1 means that we are faster than FA3."""
    times = by_impl(table, ["batch"], "ms").reindex(index=table.batch.unique(), columns=[OURS, DETERMINISTIC, "fa3"])
    own = table[table.impl == OURS].set_index("batch")
    columns = {
        "ours, µs": 1e3 * times[OURS],
        "FA3, µs": 1e3 * times["fa3"],
        "over FA3": times["fa3"] / times[OURS],
        "TB/s": own.cache_bytes / own.ms / 1e9,
        "TFLOP/s": own.tflops,
        "deterministic, µs": 1e3 * times[DETERMINISTIC],
    }
    return pd.DataFrame(columns, index=times.index)


def _run_once(batch: str) -> None:
    flashtrio.attention_with_kvcache(**arguments(BATCHES[batch], benchmark.DEVICE))


CASES: list[Row] = [{"batch": name} for name in BATCHES]
WARM_UPS = [partial(_run_once, name) for name in ("ragged lengths", "FP8 cache", "MLA, 16 heads")]
EXPERIMENT = Experiment("serving", CASES, measure, ("paged",), "hopper", WARM_UPS)
