"""flash_attn_with_kvcache, of flash-attn 2 and of FlashAttention-3."""

import itertools
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import GPU, kernels_need_gpu, needs_gpu
from support.checks import assert_lse_is_close, assert_within_rule
from support.drop_in import both_ways, by_keyword, chunk_mask, compiled, ints, scores_of_qv, unchecked
from support.features import captured, random
from support.fp8 import E4M3

from flashtrio.compat.flash_attn import flash_attn_with_kvcache as fa2
from flashtrio.compat.flash_attn_3 import flash_attn_with_kvcache as fa3
from flashtrio.compat.flash_attn_3 import get_scheduler_metadata
from flashtrio.compat.flash_attn_3.flash_attn_interface import _flash_attn_forward
from flashtrio.reference import standard_attention

HELD, CAPACITY = [13, 0, 30], 48
TABLE = [[4, -1, -1], [7, 99, -1], [0, 8, 2]]
OPTIONS = {"softmax_scale": 0.2, "window_size": (17, 1), "softcap": 2.0}
CACHES = ("k_cache", "v_cache")

half = partial(random, dtype=torch.float16)
both_faces = pytest.mark.parametrize("function", [fa2, fa3], ids=["fa2", "fa3"])


def case(function, *features):
    """The arguments of a call, by name: three sequences, with four query and two KV heads."""
    rows = (9, 16) if "paged" in features else (5 if {"rows", "spare rows"} & set(features) else 3, CAPACITY)
    named = {"q": half(3, 3, 4, 64), "k_cache": half(*rows, 2, 64), "v_cache": half(*rows, 2, 64)}
    angles = random(CAPACITY, 16) * 3
    extras = {
        "lengths": {"cache_seqlens": ints(HELD)},
        "one length": {"cache_seqlens": 21},
        "new": {"k": half(3, 3, 2, 64), "v": half(3, 3, 2, 64)},
        "rotary": {"rotary_cos": angles.cos().half(), "rotary_sin": angles.sin().half()},
        "halves": {"rotary_interleaved": False},
        "paged": {"block_table" if function is fa2 else "page_table": ints(TABLE)},
        "rows": {"cache_batch_idx": ints([2, 0, 1] if "paged" in features else [4, 0, 3])},
        "spare rows": {},
        "padding": {"cache_leftpad": ints([5, 0, 17])},
        "causal": {"causal": True},
        "options": OPTIONS | {"num_splits": 4},
        "alibi": {"alibi_slopes": random(3, 4).abs() / 8},
        "tuning": {"scheduler_metadata": ints([0]), "pack_gqa": False, "sm_margin": 4},
        "packed q": {"q": half(9, 4, 64), "cu_seqlens_q": ints([1, 4, 4, 8]), "max_seqlen_q": 4},
        "packed new": {"k": half(9, 2, 64), "v": half(9, 2, 64), "cu_seqlens_k_new": ints([1, 4, 4, 8])},
        "rotary places": {"rotary_seqlens": ints([2, 9, 40])},
        "chunk": {"attention_chunk": 7},
        "fp8": {f"{name}_descale": 0.5 + random(3, 2).sigmoid() for name in "qkv"},
        "qv": {},
    }
    for feature in features:
        named |= extras[feature]
    if {"paged", "rows"} <= set(features):
        named["block_table" if function is fa2 else "page_table"] = ints([TABLE[1], TABLE[2], TABLE[0]])
    if "qv" in features:
        named["qv"] = torch.randn_like(named["q"])
    if "fp8" in features:
        named |= {name: named[name].to(E4M3) for name in ("q", "k_cache", "v_cache", "k", "v") if name in named}
    return named


def rotated(x, first, named, same_place=False):
    """(seqlen, heads, head_dim), by complex multiplication."""
    if "rotary_cos" not in named:
        return x
    turns = torch.complex(named["rotary_cos"].double(), named["rotary_sin"].double())
    turns = turns[first : first + (1 if same_place else len(x)), None]
    a, b = (slice(0, 32, 2), slice(1, 32, 2)) if named.get("rotary_interleaved", True) else (slice(16), slice(16, 32))
    turned, x = torch.complex(x[..., a].double(), x[..., b].double()) * turns, x.clone()
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


def by_definition(named, dtype):
    """The output, the LSE and the two caches afterwards, one sequence at a time."""
    q, caches = named["q"].to(dtype), [named[name].to(dtype, copy=True) for name in ("k_cache", "v_cache")]
    out, lse = torch.zeros_like(q), torch.full_like(q[..., 0], -torch.inf)
    table, held = named.get("block_table", named.get("page_table")), named.get("cache_seqlens", CAPACITY)
    chunk, window = named.get("attention_chunk", 0), named.get("window_size")

    def own(b, bounds):
        return slice(*named[bounds][b : b + 2].tolist()) if bounds in named else b

    for b, length in enumerate([held] * 3 if isinstance(held, int) else held.tolist()):
        row, start = (
            int(named[name][b]) if name in named else x for name, x in (("cache_batch_idx", b), ("cache_leftpad", 0))
        )
        first, rows = int(named["rotary_seqlens"][b]) if "rotary_seqlens" in named else length, own(b, "cu_seqlens_q")
        pages = [row] if table is None else table[row].tolist()
        slots = list(itertools.product(pages, range(caches[0].shape[1])))
        if "k" in named:
            k, v = (named[name][own(b, "cu_seqlens_k_new")].to(dtype) for name in "kv")
            for new in zip(rotated(k, first, named), v, strict=True):
                caches[0][slots[length]], caches[1][slots[length]], length = *new, length + 1
        at = ints(slots[start:length]).reshape(-1, 2).long().unbind(1)
        tensors = rotated(q[rows], first, named, not (named.get("causal") or window or chunk)), *(x[at] for x in caches)
        if "q_descale" in named:
            descales = (named[f"{name}_descale"][b] for name in "qkv")
            pairs = zip(tensors, descales, strict=True)
            tensors = [(x * descale.repeat_interleave(x.shape[1] // 2)[:, None]).to(dtype) for x, descale in pairs]
        own_q, k, v = (x[None] for x in tensors)
        scale = named.get("softmax_scale", (128 if "qv" in named else 64) ** -0.5)
        part, part_lse = standard_attention(
            own_q, k, v, causal=named.get("causal", False), scale=scale, window=window, softcap=named.get("softcap"),
            alibi_slopes=named["alibi_slopes"][b] if "alibi_slopes" in named else None,
            mask=chunk_mask(own_q.shape[1], k.shape[1], chunk), return_lse=True,
            bias=scores_of_qv(named["qv"][rows][None].to(dtype), v, scale) if "qv" in named else None,
        )  # fmt: skip
        out[rows], lse[rows] = part[0], part_lse[0].mT
    return out, lse.mT, caches


def check(call, function, named):
    fp8 = named["q"].dtype == E4M3
    standard, _, caches = by_definition(named, torch.bfloat16 if fp8 else torch.float16)
    exact, exact_lse, _ = by_definition(named, torch.float64)
    lengths = named.get("cache_seqlens")
    before = lengths.clone() if isinstance(lengths, torch.Tensor) else lengths

    out, lse, *rest = call(function, **named, return_softmax_lse=True)
    assert [x.shape for x in rest] == ([] if function is fa2 else [(0,), (0,)])
    assert_within_rule("out", out, standard, exact)
    if fp8 or "rotary_cos" in named:  # q and k are rounded once more, by up to half a step of scores below 8
        torch.testing.assert_close(lse.double(), exact_lse, rtol=0, atol=4 * torch.finfo(out.dtype).eps)
    else:
        assert_lse_is_close(lse, exact_lse)
    step = torch.finfo(torch.float16).eps if "rotary_cos" in named else 0
    torch.testing.assert_close(named["k_cache"].to(out.dtype), caches[0], rtol=step, atol=step / 64)
    assert torch.equal(named["v_cache"].to(out.dtype), caches[1])
    torch.testing.assert_close(lengths, before)


@both_ways
@both_faces
@pytest.mark.parametrize(
    "features",
    [
        [],
        ["one length", "new", "causal"],
        ["lengths", "new", "rotary"],
        ["lengths", "new", "rotary", "halves", "rows", "padding", "options"],
        ["lengths", "new", "rotary", "paged", "causal"],
        ["lengths", "paged", "rows"],
    ],
    ids=", ".join,
)
def test_what_both_take(call, function, features):
    own = ["tuning" if function is fa3 else "alibi"] if "options" in features else []
    check(call, function, case(function, *features, *own))


def test_spare_rows_pass_only_in_flash_attn_2():
    """In FA3 they are most likely a pool of pages whose table was forgotten, and others' keys would be overwritten."""
    check(by_keyword, fa2, case(fa2, "spare rows", "one length", "new", "causal"))
    with pytest.raises(ValueError, match=r"k_cache has 5 rows for 3 sequences\. Give page_table"):
        fa3(**case(fa3, "spare rows", "one length", "new"))


FA3_CASES = [
    ["lengths", "packed q", "paged", "causal"],
    ["lengths", "packed q", "packed new", "rotary", "paged", "causal"],
    ["one length", "packed q", "new", "rotary", "halves"],
    ["lengths", "new", "rotary", "rotary places", "rows", "padding", "options"],
    ["lengths", "packed q", "packed new", "rotary", "paged", "padding", "chunk"],
    ["lengths", "new", "rows", "padding", "qv"],
    ["lengths", "packed q", "packed new", "paged", "fp8", "options"],
]


@both_ways
@pytest.mark.parametrize("features", FA3_CASES, ids=", ".join)
def test_what_only_fa3_takes(call, features):
    check(call, fa3, case(fa3, *features))


@pytest.mark.parametrize("features", [["new"], ["new", "chunk"], []], ids=", ".join)
def test_rotary_seqlens_mean_nothing_without_tables(features):
    check(by_keyword, fa3, case(fa3, "lengths", "rotary places", *features))


def test_16_bit_queries_read_an_e4m3_cache_as_if_it_were_dequantised():
    named = case(fa3, "lengths", "paged", "fp8", "causal")
    ones = {"q_descale": torch.ones_like(named["q_descale"])}
    standard, exact = (by_definition(named | ones, dtype)[0] for dtype in (torch.bfloat16, torch.float64))
    assert_within_rule("out", fa3(**named | {"q": named["q"].bfloat16()}), standard, exact)


@pytest.mark.parametrize("packed", [False, True])
def test_unused_queries_get_zeros(packed):
    named = case(fa3, "lengths", "new", "paged", "causal")
    q, used = named.pop("q"), ints([2, 0, 3])
    kept = (torch.arange(3, device=q.device) < used[:, None]).flatten()
    want = fa3(q.flatten(0, 1)[kept], **named, cu_seqlens_q=ints([0, 2, 2, 5]), max_seqlen_q=3)
    out = _flash_attn_forward(
        q.flatten(0, 1) if packed else q, *(named[name] for name in (*CACHES, "k", "v")), seqused_q=used,
        cu_seqlens_q=ints([0, 3, 6, 9]) if packed else None, max_seqlen_q=3, seqused_k=named["cache_seqlens"],
        page_table=named["page_table"], causal=True,
    )[0].view(9, 4, 64)  # fmt: skip
    torch.testing.assert_close(out[kept], want, rtol=0, atol=2e-3)
    assert (out[~kept] == 0).all()


def test_fa3_takes_tables_that_end_with_the_last_token():
    named = case(fa3, "lengths", "new", "rotary", "causal")
    check(by_keyword, fa3, named | {name: named[name][: max(HELD) + 3] for name in ("rotary_cos", "rotary_sin")})


@pytest.mark.parametrize("features", [["fp8"], ["fp8", "packed q", "packed new", "paged"], []], ids=", ".join)
def test_e4m3_rotary_tables_count_for_their_values(features):
    named = case(fa3, "lengths", "new", "rotary", "causal", *features)
    tables = {name: named[name].to(E4M3) for name in ("rotary_cos", "rotary_sin")}
    wide = named | {name: x.half() for name, x in tables.items()} | {name: named[name].clone() for name in CACHES}
    exact, _, (exact_k, _) = by_definition(wide, torch.float64)
    out = fa3(**named | tables)
    torch.testing.assert_close(out, fa3(**wide), rtol=0, atol=0 if features else 2e-3)
    step = torch.finfo(named["k"].dtype).eps  # the new keys are rounded to the cache's dtype
    torch.testing.assert_close(named["k_cache"].double(), exact_k, rtol=step, atol=step / 64)
    torch.testing.assert_close(out.double(), exact, rtol=0, atol=4 * step)


def test_a_rotated_e4m3_key_saturates():
    named = case(fa3, "lengths", "new", "rotary", "fp8")
    named["k"] = torch.full_like(named["k"], 448, dtype=torch.float32).to(E4M3)
    assert fa3(**named).isfinite().all()
    assert named["k_cache"].float().max() == 448


def test_scheduler_metadata_is_taken_and_changes_nothing():
    named = case(fa3, "lengths", "causal")
    metadata = get_scheduler_metadata(
        3, 3, CAPACITY, 4, 2, 64, named["cache_seqlens"], window_size=torch.tensor([4, 0])
    )
    assert (metadata.dtype, metadata.device) == (torch.int32, named["q"].device)
    assert torch.equal(fa3(**named, scheduler_metadata=metadata), fa3(**named))
    with pytest.raises(ValueError, match=r"cache_seqlens must have shape \(2\)"):
        get_scheduler_metadata(2, 3, CAPACITY, 4, 2, 64, named["cache_seqlens"])


@both_faces
def test_numbers_may_come_in_tensors(function):
    named = case(function, "one length", "options")
    in_tensors = {name: torch.tensor(x) for name, x in named.items() if not isinstance(x, torch.Tensor)}
    torch.testing.assert_close(function(**named | in_tensors), function(**named), rtol=0, atol=2e-3)


ROADS = [(fa2, []), (fa3, ["packed q"]), (fa3, ["packed q", "packed new"]), (fa3, ["fp8"]), (fa3, ["qv"])]
every_road = pytest.mark.parametrize(("function", "features"), ROADS, ids=["direct", "padded", "packed", "e4m3", "qv"])


def bits(named):
    return [named[name].view(torch.uint8).clone() for name in CACHES]


@pytest.mark.parametrize("entry", [0, -1, 99], ids=["nan", "-1", "past the end"])
@pytest.mark.parametrize(
    ("function", "features", "limit"),
    [*((*road, {"window_size": (14, 0)}) for road in ROADS), (fa3, [], {"attention_chunk": 16})],
    ids=["direct", "padded", "packed", "e4m3", "qv", "chunk"],
)
def test_a_page_that_no_query_sees_is_ignored(function, features, limit, entry):
    """The last sequence's first query stands at key 30, and just misses page 0. Its padding would not."""
    named = case(function, "lengths", "new", "paged", *features) | limit
    if "packed q" in features:
        named |= {"cu_seqlens_q": ints([0, 5, 5, 8]), "max_seqlen_q": 5}
    want = function(**named)
    for name in CACHES:
        named[name][0] = torch.full_like(named[name][0], torch.nan, dtype=torch.float32).to(named[name].dtype)
    named["block_table" if function is fa2 else "page_table"][2, 0] = entry
    assert want.isfinite().all()
    assert torch.equal(function(**named), want)
    with unchecked():
        torch.testing.assert_close(function(**named), want, rtol=0, atol=4 * torch.finfo(want.dtype).eps)


@every_road
@pytest.mark.parametrize("start", [-1, 35])
def test_padding_outside_a_sequence_raises_on_the_cpu_and_elsewhere_spoils_it(function, features, start):
    named = case(function, "lengths", "new", "options", *features) | {"cache_leftpad": ints([0, 0, start])}
    before = bits(named)
    if not GPU:
        with pytest.raises(ValueError, match=f"cache_(leftpad|starts) must .*, got {start}"):
            function(**named)
        torch.testing.assert_close(bits(named), before)
    with unchecked():
        out = function(**named)
    others, own = (out[:4], out[4:8]) if "packed q" in features else (out[:2], out[2])
    assert own.isnan().all() and others.isfinite().all()


@every_road
@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("k_cache is expanded", lambda x: {"k_cache": x["k_cache"][:1].expand_as(x["k_cache"])}),
        ("share memory", lambda x: {"v_cache": x["k_cache"]}),
        ("share memory", lambda x: {"v_cache": x["k_cache"][:]}),
        ("scale must be finite", lambda x: {"softmax_scale": float("nan")}),
        ("scale must be a Python number", lambda x: {"softmax_scale": "0.1"}),
        ("softcap must be between", lambda x: {"softcap": 1e35}),
        ("number of heads must divide", lambda x: {name: x[name][..., :3, :] for name in ("q", "qv") if name in x}),
    ],
)
def test_a_refused_call_writes_nothing(function, features, message, change):
    named = case(function, "lengths", "new", *features)
    before = bits(named)
    with pytest.raises((TypeError, ValueError), match=message):
        function(**named | change(named))
    torch.testing.assert_close(bits(named), before)


@every_road
@pytest.mark.parametrize("fault", ["one row", "one page", "a missing page"])
def test_on_the_cpu_wrong_tables_raise_before_anything_is_written(function, features, fault):
    named = case(function, "lengths", "new", "rows" if fault == "one row" else "paged", *features)
    if fault == "one row":
        named["cache_batch_idx"][2] = named["cache_batch_idx"][0]
    else:
        named["block_table" if function is fa2 else "page_table"][2, 0] = 4 if fault == "one page" else -1
    named = {name: x.cpu() if isinstance(x, torch.Tensor) else x for name, x in named.items()}
    before = bits(named)
    with pytest.raises(ValueError, match="got -1" if fault == "a missing page" else r"collide.*sequences \[0, 2\]"):
        function(**named)
    torch.testing.assert_close(bits(named), before)


@pytest.mark.parametrize(("function", "features"), [(fa2, []), (fa2, ["paged"]), (fa3, ["qv"])])
def test_one_cache_batch_idx_expanded_to_all_may_be_read_but_not_written(function, features):
    named = case(function, "lengths", *features) | {"cache_batch_idx": ints([2]).expand(3)}
    check(by_keyword, function, named)
    with unchecked(), pytest.raises(ValueError, match="the appends collide"):
        function(**named, k=half(3, 3, 2, 64), v=half(3, 3, 2, 64))


def test_bounds_of_new_keys_mean_nothing_without_any():
    check(by_keyword, fa3, case(fa3, "lengths", "packed q") | {"cu_seqlens_k_new": ints([0, 13, 13, 43])})


@pytest.mark.parametrize("features", [["packed q"], ["chunk"]], ids=", ".join)
def test_nan_in_unused_slots_is_never_seen(features):
    named = case(fa3, "lengths", "padding", *features)
    want = fa3(**named)
    for b, length in enumerate(HELD):
        for cache in (named["k_cache"], named["v_cache"]):
            cache[b, length:] = cache[b, : named["cache_leftpad"][b]] = torch.nan
    assert torch.equal(fa3(**named), want)


@pytest.mark.parametrize("held", [[47, 5, 48], [48, 48, 48]], ids=["one fits", "none fits"])
def test_a_sequence_that_does_not_fit_gets_nan_and_spoils_nothing_else(held):
    named = case(fa3, "new", "chunk") | {"cache_seqlens": ints(held)}
    buffers = half(2, 5, CAPACITY + 4, 2, 64)
    named["k_cache"], named["v_cache"], want = *buffers[:, 1:4, :CAPACITY], buffers.clone()
    for b, length in enumerate(held):
        room = 3 * (length + 3 <= CAPACITY)
        want[:, b + 1, length : length + room] = torch.stack([named["k"][b, :room], named["v"][b, :room]])
    if not GPU:
        with pytest.raises(ValueError, match=r"too few for cache_seqlens 4. and 3 new ones"):
            fa3(**named)
    with unchecked():
        out = fa3(**named)
    assert out.isnan().flatten(1).sum(1).tolist() == [out[0].numel() * (length > 45) for length in held]
    assert torch.equal(buffers, want)


@both_faces
@pytest.mark.parametrize(("num_splits", "whole"), [(0, False), (1, True), (8, False)])
def test_one_split_keeps_the_keys_whole(function, num_splits, whole):
    module = fa2.__module__ if function is fa2 else "flashtrio.compat.flash_attn_3._decode"
    with mock.patch(f"{module}.attention_with_kvcache", return_value=(None, None)) as core:
        function(**case(function), num_splits=num_splits)
    assert core.call_args.kwargs["deterministic"] is whole


@pytest.mark.parametrize(("function", "compile"), [(fa2, False), (fa3, False), (fa2, True)])
def test_gradients_may_be_on_but_a_backward_raises(function, compile):
    named = case(function, "lengths", "new")
    want = function(**named)
    named["k"].requires_grad_()
    out = (compiled(function) if compile else function)(**named)
    assert torch.equal(out, want) and not named["k_cache"].requires_grad
    with pytest.raises(NotImplementedError, match="flash_attn_with_kvcache has no gradient"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("function", "features", "changes", "message"),
    [
        (fa2, ["new"], {}, "new k and v need cache_seqlens"),
        (fa2, ["new"], {"cache_seqlens": 46}, "too few for cache_seqlens 46"),
        (fa3, ["new", "chunk"], {"cache_seqlens": 46}, "too few for cache_seqlens 46"),
        (fa2, [], {"cache_leftpad": torch.zeros(3)}, "cache_leftpad must be torch.int32"),
        (fa2, [], {"block_table": torch.zeros(3)}, r"block_table must have shape \(3, pages\)"),
        (fa3, ["packed q"], {"max_seqlen_q": None}, "max_seqlen_q must be an int"),
        (fa3, ["lengths", "rotary", "chunk"], {}, "need new k and v"),
        (fa3, ["lengths", "packed new"], {"v": None}, "must be given together"),
    ],
)
def test_bad_arguments(function, features, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(**case(function, *features) | changes)


each_road = pytest.mark.parametrize(
    ("function", "features"),
    [(fa2, ["lengths", "new", "rotary", "paged", "causal"]), (fa3, FA3_CASES[1]), (fa3, FA3_CASES[-1])],
    ids=["direct", "padded", "copied"],
)


@each_road
def test_torch_compile(function, features):
    check(lambda function, **named: compiled(function)(**named), function, case(function, *features))


def test_a_dynamic_graph_takes_a_window_with_packed_queries():
    kernels_need_gpu(2)
    named = case(fa3, "lengths", "packed q", "options")
    check(lambda function, **named: compiled(function, dynamic=True)(**named), fa3, named)


@needs_gpu
@each_road
def test_a_cuda_graph_replays_on_new_lengths(function, features):
    named = case(function, *features)
    graph, got = captured(partial(function, **named, return_softmax_lse=True))
    named["cache_seqlens"].copy_(ints([6, 11, 41]))
    check(lambda function, **named: (graph.replay(), got)[1], function, named)
