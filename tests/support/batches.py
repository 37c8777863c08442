"""A server's batch over a paged cache with NaN in every unused slot, and its result by the definition."""

from dataclasses import dataclass, field
from itertools import accumulate

import torch

from flashtrio import attention_with_kvcache
from flashtrio.reference import exact_attention, standard_attention

from .backends import DEVICE
from .caches import angles, ints, normal, turned
from .checks import assert_lse_is_close, assert_within_rule, fresh_memory_is_nan

E4M3 = torch.float8_e4m3fn


def random_tree(nodes):
    """The mask of a tree whose parents come before their children."""
    mask = torch.eye(nodes, dtype=torch.bool)
    for node in range(1, nodes):
        mask[node] |= mask[int(torch.randint(node, ()))]
    return mask.to(DEVICE)


@dataclass
class Batch:
    """`lengths` count the queries' own tokens. With `appends`, the call writes those into the cache."""

    lengths: list[int]
    queries: list[int]
    heads: int = 4
    kv_heads: int = 2
    head_dim: int = 64
    value_dim: int | None = None
    page_size: int = 16
    dtype: torch.dtype = torch.float16
    packed: bool = True
    appends: bool = False
    rotates: bool = False
    e4m3: str = ""  # "kv" or "qkv"
    latent: str = ""  # "shared" for one cache of K's and V's channels, or "qv"
    nodes: int = 0  # the columns of a tree mask
    starts: list[int] | None = None
    prefix_pages: int = 0  # All sequences share this many first pages.
    options: dict = field(default_factory=lambda: {"causal": True})

    def __post_init__(self):
        batch, self.value_dim = len(self.lengths), self.value_dim or self.head_dim
        self.rotary = angles(max(self.lengths) + 1, 16) if self.rotates else {}
        self.descales = {f"{name}_descale": 0.5 + torch.rand(batch, self.kv_heads, device=DEVICE) for name in self.e4m3}
        self.trees = [random_tree(count) if count <= self.nodes else None for count in self.queries]
        q_dtype, kv_dtype = (E4M3 if name in self.e4m3 else self.dtype for name in "qk")
        self.q = [normal(count, self.heads, self.head_dim, dtype=q_dtype) for count in self.queries]
        self.qv = [normal(count, self.heads, self.value_dim, dtype=self.dtype) for count in self.queries]
        self.k, self.v = (
            [normal(length, self.kv_heads, size, dtype=kv_dtype).to(self.dtype) for length in self.lengths]
            for size in (self.head_dim, self.value_dim)
        )
        shared = self.prefix_pages * self.page_size
        for x in (*self.k[1:], *self.v[1:]):
            x[:shared] = (self.k if any(x is k for k in self.k) else self.v)[0][:shared]
        if self.latent == "shared":
            self.v = [k[..., : self.value_dim] for k in self.k]
        self._fill_cache(kv_dtype)

    def _fill_cache(self, dtype):
        counts = [-(-length // self.page_size) for length in self.lengths]
        order = torch.randperm(sum(counts) + 2, device=DEVICE).int()
        self.table = torch.full((len(counts), max(counts) + 1), -7, dtype=torch.int32, device=DEVICE)
        for row, pages in zip(self.table, order[2:].split(counts), strict=True):
            row[: len(pages)] = pages
        self.table[:, : self.prefix_pages] = self.table[0, : self.prefix_pages].clone()
        self.caches = []
        for tokens in (self.k, self.v):
            pool = tokens[0].new_full((len(order), self.page_size, *tokens[0].shape[1:]), torch.nan)
            for b, x in enumerate(tokens):
                held = torch.arange(self.start(b), len(x) - self.appends * self.queries[b], device=DEVICE)
                pool[self.slots(b, held)] = x[held]
            self.caches.append(pool.to(dtype))
        if self.latent == "shared":
            self.caches[1] = self.caches[0][..., : self.value_dim]

    def start(self, b):
        return self.starts[b] if self.starts else 0

    def slots(self, b, tokens):
        return self.table[b, tokens // self.page_size].long(), tokens % self.page_size

    def joined(self, parts):
        """A packed tensor has two tokens after its sequences."""
        wide = [x.to(self.dtype) if x.dtype == E4M3 else x for x in parts]
        joined = torch.cat([*wide, wide[0].new_ones(2, *wide[0].shape[1:])]) if self.packed else torch.stack(wide)
        return joined.to(parts[0].dtype)

    def arguments(self):
        held = [length - self.appends * count for length, count in zip(self.lengths, self.queries, strict=True)]
        named = {"q": self.joined(self.q), "k_cache": self.caches[0], "v_cache": self.caches[1]}
        named |= {"cache_seqlens": ints(held), "page_table": self.table, **self.options, **self.descales, **self.rotary}
        if self.packed:
            named["cu_seqlens_q"] = ints([0, *accumulate(self.queries)])
        if self.starts:
            named["cache_starts"] = ints(self.starts)
        if self.latent == "qv":
            named["qv"] = self.joined(self.qv)
        if self.appends:
            for name in "k" if self.latent == "shared" else "kv":
                named[name] = self.joined([x[first:] for x, first in zip(getattr(self, name), held, strict=True)])
        if self.nodes:
            rows = [torch.ones(count, self.nodes, dtype=torch.bool, device=DEVICE) for count in self.queries]
            for own, tree in zip(rows, self.trees, strict=True):
                if tree is not None:
                    own[:, : len(tree)] = tree
            named["tree_mask"] = self.joined(rows)
        return named

    def positions(self, b):
        """Of the sequence's queries, and of its keys."""
        first, tree = self.lengths[b] - self.queries[b], self.trees[b] if self.nodes else None
        queries = first + (torch.arange(self.queries[b], device=DEVICE) if tree is None else tree.sum(1) - 1)
        return queries, torch.cat([torch.arange(max(first, 0), device=DEVICE), queries[max(-first, 0) :]])

    def mask(self, b):
        (queries, keys), start = self.positions(b), self.start(b)
        (left, right), chunk = self.options.get("window", (None, None)), self.options.get("chunk")
        ahead, right = keys - queries[:, None], 0 if self.options.get("causal") else right
        mask = (torch.arange(len(keys), device=DEVICE) >= start) & (left is None or ahead >= -left)
        mask = mask.expand(len(queries), -1).clone()
        if self.nodes and self.trees[b] is not None:
            nodes = min(len(queries), len(keys))
            mask[:, len(keys) - nodes :] &= self.trees[b][:, len(queries) - nodes :]
            return mask & ((keys - start) // chunk >= (queries[:, None] - start) // chunk) if chunk else mask
        mask &= right is None or ahead <= right
        return mask & ((keys - start) // chunk == (queries[:, None] - start) // chunk) if chunk else mask

    def stored(self, b):
        """The sequence's keys and values as the cache now holds them. New ones are checked against the definition."""
        tokens = torch.arange(self.start(b), self.lengths[b], device=DEVICE)
        first = self.lengths[b] - self.queries[b]
        for name, cache in zip("kv", self.caches, strict=True):
            want, got = getattr(self, name)[b].double(), cache.double()[self.slots(b, tokens)]
            if self.appends and self.rotary and name == "k":
                want[first:] = turned(want[first:], self.positions(b)[0], **self.rotary)
            if self.appends and self.e4m3:
                want[first:] /= self.descales[f"{name}_descale"][b, :, None]
            step = torch.finfo(cache.dtype).eps * bool(self.appends and (self.rotary or self.e4m3))
            torch.testing.assert_close(got, want[tokens], rtol=0.51 * step, atol=step / 64)
            want[tokens] = got
            yield want

    def expected(self, b):
        """The sequence's output by standard attention, and its output and LSE in float64."""
        q, (k, v), options = self.q[b].double(), self.stored(b), self.options
        dtype = torch.bfloat16 if "q" in self.e4m3 else self.dtype
        if self.rotary:
            moves = self.nodes or options.keys() & {"causal", "window", "chunk"}
            q = turned(q, self.positions(b)[0][: None if moves else 1], **self.rotary).to(dtype).double()
        q, k, v = (
            x * self.descales[f"{name}_descale"][b].repeat_interleave(x.shape[1] // self.kv_heads)[:, None]
            if name in self.e4m3 else x
            for name, x in zip("qkv", (q, k, v), strict=True)
        )  # fmt: skip
        if self.latent == "qv":
            q, k = torch.cat([q, self.qv[b]], 2), torch.cat([k, v], 2)
        own = {name: options[name] for name in ("softcap", "sinks", "alibi_slopes", "scale") if name in options}
        own |= {"mask": self.mask(b), "return_lse": True}
        standard = standard_attention(*(x[None].to(dtype) for x in (q, k, v)), **own)[0]
        exact, lse = exact_attention(q[None], k[None], v[None], **own)
        return standard[0], exact[0], lse[0]

    def check(self, version):
        """Runs the call, holds it to the accuracy rule, and returns the output as (tokens, heads, value_dim)."""
        with fresh_memory_is_nan():
            out, lse = attention_with_kvcache(**self.arguments(), return_lse=True, version=version)
        if self.packed:
            assert (out[-2:] == 0).all() and (lse[:, -2:] == -torch.inf).all()
        out, lse = (out[:-2], lse[:, :-2]) if self.packed else (out.flatten(0, 1), lse.transpose(0, 1).flatten(1))
        standard, exact, exact_lse = zip(*map(self.expected, range(len(self.lengths))), strict=True)
        assert_within_rule("out", out, torch.cat(standard), torch.cat(exact))
        if self.rotary:  # The turned q is rounded, and float64 may round it the other way.
            step = 8 * torch.finfo(out.dtype).eps
            torch.testing.assert_close(lse.double(), torch.cat(exact_lse, 1), rtol=1e-5, atol=step)
        else:
            assert_lse_is_close(lse, torch.cat(exact_lse, 1))
        return out


def random_batch(draw, longest):
    """`draw` is a random.Random."""
    count, packed = draw.choice([1, 3, 6]), draw.random() < 0.7
    latent = draw.choice(["shared", "qv"]) if draw.random() < 0.15 else ""
    queries = [draw.choice([0, 1, 1, 1, 3, 20, longest // 5]) for _ in range(count)]
    queries = queries if packed else [max(queries[0], 1)] * count
    appends, page_size = draw.random() < 0.5, draw.choice([1, 5, 16, 16, 48, 64, 256])
    lengths = [draw.choice([0, draw.randint(0, 40), draw.randint(0, longest)]) + own * appends for own in queries]
    prefix_pages = (min(length - own for length, own in zip(lengths, queries, strict=True))) // page_size
    starts = [draw.randint(0, max(n - own, 0)) for n, own in zip(lengths, queries, strict=True)]
    starts = starts if draw.random() < 0.2 else None
    kv_heads = 1 if latent else draw.choice([1, 2, 3, 8])
    heads = draw.choice([16, 40, 128]) if latent else kv_heads * draw.choice([1, 4, 7])
    head_dim, value_dim = draw.choice([(64, 64), (128, 128), (128, 128), (256, 256), (192, 128), (80, 48)])
    if latent:
        head_dim, value_dim = 576 if latent == "shared" else 64, 512
    nodes = (20 if packed else queries[0]) * (draw.random() < 0.2)
    options = {
        "window": (draw.randint(0, longest // 2), draw.choice([0, 2, None])), "chunk": draw.randint(1, longest // 2),
        "softcap": 4.0, "sinks": normal(heads).float(), "deterministic": True,
    } | ({} if nodes else {"alibi_slopes": normal(heads).float().abs() / 256})  # fmt: skip
    options = {name: x for name, x in options.items() if draw.random() < 0.2}
    return Batch(
        lengths, queries, heads, kv_heads, head_dim, value_dim, page_size, draw.choice([torch.float16, torch.bfloat16]),
        packed, appends, rotates=appends and latent != "shared" and draw.random() < 0.4,
        e4m3="" if latent else draw.choice(["", "", "kv", "qkv"]), latent=latent, nodes=nodes, starts=starts,
        prefix_pages=0 if starts else max(prefix_pages, 0),
        options=options | ({"causal": True} if draw.random() < 0.8 else {}),
    )  # fmt: skip
