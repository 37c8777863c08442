"""KV caches with NaN in every unused slot, and the accuracy rule for a call over one."""

import torch

import flashtrio
from flashtrio.reference import exact_attention, standard_attention

from .backends import DEVICE
from .checks import assert_lse_is_close, assert_within_rule, fresh_memory_is_nan


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def normal(*shape, dtype=torch.float16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def held(lengths, capacity, kv_heads=2, head_dim=64, value_dim=None, dtype=torch.float16, starts=None):
    """k_cache and v_cache, a row for each sequence."""
    places = torch.arange(capacity, device=DEVICE)
    unused = (places >= ints(lengths)[:, None]) | (places < ints(starts or [0])[:, None])
    sizes = head_dim, value_dim or head_dim
    caches = (normal(len(lengths), capacity, kv_heads, size, dtype=dtype) for size in sizes)
    return [x.masked_fill(unused[..., None, None], torch.nan) for x in caches]


def paged(k_cache, v_cache, page_size):
    """The same tokens in shuffled pages, among two pages of NaN, and their table."""
    batch, count = len(k_cache), k_cache.shape[1] // page_size
    table = torch.randperm(batch * count + 2, device=DEVICE)[2:].view(batch, count)
    pools = [x.new_full((batch * count + 2, page_size, *x.shape[2:]), torch.nan) for x in (k_cache, v_cache)]
    for pool, x in zip(pools, (k_cache, v_cache), strict=True):
        pool[table] = x.unflatten(1, (count, page_size))
    return *pools, table.int()


def angles(places, pairs, dtype=torch.float32):
    turns = torch.rand(places, pairs, device=DEVICE) * 6.3
    return {"rotary_cos": turns.cos().to(dtype), "rotary_sin": turns.sin().to(dtype)}


def turned(x, places, rotary_cos, rotary_sin, rotary_interleaved=False):
    """By complex multiplication in float64, for one sequence's (tokens, heads, head_dim)."""
    pairs, wide = rotary_cos.shape[1], x.double()
    factor = torch.complex(rotary_cos[places].double(), rotary_sin[places].double())[:, None]
    order = torch.arange(2 * pairs, device=DEVICE)
    real, imaginary = order.view(pairs, 2).T if rotary_interleaved else order.view(2, pairs)
    product = torch.complex(wide[..., real], wide[..., imaginary]) * factor
    wide[..., real], wide[..., imaginary] = product.real, product.imag
    return wide


def assert_attends(got, qs, k_rows, v_rows, starts, ends, **options):
    """`got` is (out, lse). The reference runs on each sequence's own slice of the rows."""
    slopes, results = options.pop("alibi_slopes", None), {standard_attention: [], exact_attention: []}
    for b, (start, end) in enumerate(zip(starts, ends, strict=True)):
        own = options if slopes is None else options | {"alibi_slopes": slopes[b] if slopes.ndim == 2 else slopes}
        q, k, v = qs[b][None], k_rows[b, None, start:end], v_rows[b, None, start:end]
        results[standard_attention].append(standard_attention(q.to(k.dtype), k, v, return_lse=True, **own))
        results[exact_attention].append(exact_attention(q.to(k.dtype), k, v, return_lse=True, **own))
    (standard, _), (exact, exact_lse) = (map(torch.cat, zip(*each, strict=True)) for each in results.values())
    assert_within_rule("out", got[0], standard, exact)
    return exact_lse


def check_cache(version, q, k_cache, v_cache, lengths, page_size=None, new=None, starts=None, rotary=None, **options):
    """Hold a call to the rule, and the caches afterwards to what they must hold. `new` is (k, v)."""
    want_k, want_v, qs, added = k_cache.clone(), v_cache.clone(), q.double(), new[0].shape[1] if new else 0
    for b, length in enumerate(lengths if new else ()):
        places = length + torch.arange(max(added, q.shape[1]), device=DEVICE)
        want_k[b, places[:added]] = turned(new[0][b], places[:added], **rotary).to(q.dtype) if rotary else new[0][b]
        want_v[b, places[:added]] = new[1][b]
        if rotary:
            moving = options.get("causal") or options.get("window")
            qs[b] = turned(q[b], places[: q.shape[1] if moving else 1], **rotary)

    *caches, table = paged(k_cache, v_cache, page_size) if page_size else (k_cache, v_cache, None)
    given = {"page_table": table, "cache_starts": starts and ints(starts), **(rotary or {})}
    given |= dict(zip("kv", new or (), strict=False))
    with fresh_memory_is_nan():
        got = flashtrio.attention_with_kvcache(
            q, *caches, ints(lengths), return_lse=True, version=version, **given, **options
        )
    k_rows, v_rows = caches if table is None else (x[table].flatten(1, 2) for x in caches)
    torch.testing.assert_close(k_rows, want_k, equal_nan=True, **({} if rotary else {"rtol": 0, "atol": 0}))
    torch.testing.assert_close(v_rows, want_v, equal_nan=True, rtol=0, atol=0)
    options.pop("deterministic", None)
    ends = [length + added for length in lengths]
    exact_lse = assert_attends(got, qs, k_rows, v_rows, starts or [0] * len(lengths), ends, **options)
    if rotary:  # the turned q is rounded, and float64 may round it the other way
        torch.testing.assert_close(got[1].double(), exact_lse, rtol=1e-5, atol=8 * torch.finfo(q.dtype).eps)
    else:
        assert_lse_is_close(got[1], exact_lse)
    return got
