"""score_mod and mask_mod in every kernel.

Each new function is a new kernel, so most tests share `rich` and `looked_up`, and vary only what those capture.
"""

import itertools
import random
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, PORTABLE, V2, V3, featured_versions, kernels_need_gpu, needs_gpu, needs_memory
from support.checks import everything, incoming, inputs, leaves
from support.variants import (
    BATCH,
    HEADS,
    KV_HEADS,
    SEQLEN_K,
    SEQLEN_Q,
    VARIANTS,
    check_mods,
    compare_mods,
    with_mods,
)
from support.varlen import bounds, packed_inputs, varlen

import flashtrio
from flashtrio.reference import exact_attention, standard_attention

fused_versions = pytest.mark.parametrize("version", [V2, V3])
WITHOUT_GPU = {2: ("t5",), 3: ("forgetting", "documents")}  # the variants that CI has time for
# Compiling takes seconds for each function, so v2 runs only these.
IN_V2 = ("longformer", "documents", "block_diffusion", "windows_by_head", "alibi", "t5", "forgetting", "kerple")


def grouped(seqlen_q=SEQLEN_Q, seqlen_k=SEQLEN_K, head_dim=64, version="portable", **options):
    """Inputs with GQA. The interpreter's time goes with the number of heads, so v2 has fewer without a GPU."""
    heads, kv_heads = (2, 1) if version == 2 and DEVICE == "cpu" else (HEADS, KV_HEADS)
    return inputs(seqlen_q, seqlen_k, head_dim, **{"batch": BATCH, "heads": heads, "kv_heads": kv_heads, **options})


def normal(*shape):
    return torch.randn(shape).to(DEVICE)


def rich(table, gains, period=5, bend=0.3):
    """A curved score_mod that trains two tensors, and a mask_mod that differs by head and hides all from some rows."""

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + bend * gains[b, h] * torch.sin(score) + table[h, (q_idx - kv_idx).clamp(-20, 20)]

    def mask_mod(b, h, q_idx, kv_idx):
        return ((q_idx + 2 * kv_idx + h) % period != 0) & (q_idx % 50 != 7)

    return {"score_mod": score_mod, "mask_mod": mask_mod}


def rich_tensors(batch=BATCH):
    return {"table": normal(HEADS, 41), "gains": normal(batch, HEADS)}


def looked_up(visible):
    return {"mask_mod": lambda b, h, q_idx, kv_idx: visible[b, h, q_idx, kv_idx]}


@pytest.mark.parametrize(
    ("version", "name"),
    [
        pytest.param(*version.values, name, marks=version.marks, id=f"{version.id}-{name}")
        for version in (PORTABLE, V2, V3)
        for name in (IN_V2 if version is V2 else VARIANTS)
    ],
)
def test_variants(version, name):
    kernels_need_gpu(version, unless=name in WITHOUT_GPU.get(version, ()))
    variant, dtype = VARIANTS[name], torch.bfloat16 if len(name) % 2 else torch.float16
    check_mods(version, variant.options, *grouped(*variant.seqlens, version=version, dtype=dtype), variant.trained())


@pytest.mark.parametrize("version", [PORTABLE, V2])
def test_float32(version):
    kernels_need_gpu(version)
    check_mods(version, rich, *grouped(dtype=torch.float32), rich_tensors())


@pytest.mark.parametrize("name", ["t5", "forgetting", "tree"])
def test_portable_across_its_tiles(name, monkeypatch):
    monkeypatch.setattr("flashtrio.portable.scores.LARGEST_TILE", 64)
    variant = VARIANTS[name]
    check_mods("portable", variant.options, *grouped(*variant.seqlens), variant.trained())


# The forms of a random expression, by its kind. Each capital letter is another expression: a float, an integer or a
# bool. Floats stay small and continuous, and conditions depend only on integers, so rounding decides nothing.
FORMS = {
    "F": [
        "(F + F) / 2", "F - 0.5 * F", "F * torch.tanh(F)", "F / (1 + F.square())", "torch.sigmoid(F)", "torch.sin(F)",
        "torch.cos(F)", "torch.erf(F)", "torch.exp(-F.square())", "torch.exp2(torch.sin(F))", "torch.log(2 + F.cos())",
        "torch.log2(1 + F ** 2)", "torch.sqrt(1 + F ** 2)", "(1.5 + F.sin()) ** 1.3", "torch.where(B, F, F)", "F * B",
        "F + (I % 7).float() / 7", "F - (I % 9 / 4).floor() / 2", "F + table[h, I % 41]", "F * (I % 5 - 2.5).abs() / 2",
        "torch.nn.functional.softplus(F)", "F + (I % 11 / 2).long() / 5",
    ],
    "I": [
        "I + I", "I - I", "I * I % 101", "I // 3", "I // (I % 4 - 5)", "I % -13", "I.abs()", "-I", "I >> 2",
        "I % 50 << 3", "I & I", "I | I", "I ^ I", "~I", "torch.minimum(I, I)", "I.clamp(min=4)",
        "torch.where(B, I, I)", "I + B", "torch.fmod(I, 6)", "codes[I % 32]",
    ],
    "B": ["I < I", "I >= I", "I % 3 == 0", "I % 4 != I % 4", "B & B", "B | B", "B ^ B", "~B"],
}  # fmt: skip
LEAVES = {
    "F": ["score", "score", "gains[b, h]", "table[h, kv_idx % 41]"],
    "I": ["q_idx", "kv_idx", "q_idx - kv_idx", "kv_idx + h", "q_idx + b"],
    "B": ["q_idx > kv_idx", "(kv_idx + h) % 2 == 0"],
}


def drawn(kind, depth, generator):
    form = generator.choice((FORMS if depth else LEAVES)[kind])
    return "(" + "".join(drawn(x, depth - 1, generator) if x in FORMS else x for x in form) + ")"


@pytest.mark.parametrize(
    ("version", "seed"),
    [
        pytest.param(*version.values, seed, marks=version.marks, id=f"{version.id}-{seed}")
        for version, count in ((PORTABLE, 12), (V2, 3), (V3, 4))
        for seed in range(count)
    ],
)
def test_random_functions(version, seed):
    kernels_need_gpu(version, unless=seed == 0)
    generator = random.Random(seed)
    score = f"score + {drawn('F', 3, generator)} + gains[b, h] * (table[h, q_idx % 41] + score).sin() / 4"
    mask = f"{drawn('B', 3, generator)} ^ ((q_idx + kv_idx) % 3 == 0)"
    source = (
        f"{{'score_mod': lambda score, b, h, q_idx, kv_idx: {score}, 'mask_mod': lambda b, h, q_idx, kv_idx: {mask}}}"
    )
    print(source)  # pytest shows it if the test fails.
    codes = torch.randint(-100, 100, (32,), dtype=torch.int32).to(DEVICE)

    def options_of(**trained):
        return eval(source, {"torch": torch, "codes": codes, **trained})

    check_mods(version, options_of, *grouped(version=version), rich_tensors())


def random_mask(batch, heads, seqlen_q, seqlen_k):
    """Each block of 128 is empty, full, sparse or dense, and some rows and keys take no part."""
    blocks = -(-seqlen_q // 128), -(-seqlen_k // 128)
    count = batch * heads * blocks[0] * blocks[1]
    density = torch.tensor([0, 1, 0.02, 0.7])[torch.randperm(count) % 4].view(batch, heads, *blocks)
    density = density.repeat_interleave(128, 2).repeat_interleave(128, 3)[:, :, :seqlen_q, :seqlen_k]
    visible = torch.rand(density.shape) < density
    visible[-1, :, 3::61] = False
    visible[-1, :, :, 5::47] = False
    return visible.to(DEVICE)


@featured_versions
@pytest.mark.parametrize(("seed", "batch", "heads"), [(0, BATCH, HEADS), (1, 1, HEADS), (2, BATCH, 1), (3, 1, 1)])
def test_random_masks(version, seed, batch, heads):
    kernels_need_gpu(version, unless=seed == 0)
    torch.manual_seed(seed)
    q, k, v = grouped(131 + 45 * seed, 261, version=version)
    visible = random_mask(batch, heads, q.shape[1], k.shape[1]).expand(BATCH, HEADS, -1, -1)
    check_mods(version, partial(looked_up, visible), q, k, v)


@pytest.mark.parametrize(
    ("version", "how"),
    [
        pytest.param(*version.values, how, marks=version.marks, id=f"{version.id}-{how}")
        for version, how in ((PORTABLE, "mask_mod"), (V2, "mask_mod"), (V3, "mask_mod"), (V3, "mask"))
    ],
)
def test_nan_in_keys_that_no_query_sees_changes_nothing(version, how):
    """Such keys lie alone, fill a whole block, and end the sequence."""
    kernels_need_gpu(version, unless=how == "mask_mod")  # That kernel is the one of test_random_masks.
    q, k, v = grouped(131, 300, version=version)
    is_unseen = torch.rand(BATCH, 300, device=DEVICE) < 0.1
    is_unseen[0, 128:256] = True
    is_unseen[1, 200:] = True
    visible = random_mask(BATCH, q.shape[2], 131, 300) & ~is_unseen[:, None, None]
    options = looked_up(visible) if how == "mask_mod" else {"mask": visible}
    attend, seeds = partial(flashtrio.attention, version=version, **options), incoming(q, v, True)
    clean = everything(attend, q, k, v, *seeds)
    k[is_unseen] = torch.nan
    v[is_unseen] = torch.nan
    got = everything(attend, q, k, v, *seeds)
    torch.testing.assert_close(got, clean, rtol=2e-3, atol=1e-4)  # The gradients' sums have no fixed order.
    assert not got["dk"][is_unseen].any()
    assert not got["dv"][is_unseen].any()


def test_nan_in_unseen_keys_passes_no_score_mod():
    q, k, v = grouped()
    k[:, 100:] = torch.nan
    v[:, 100:] = torch.nan

    def options_of(**trained):
        return rich(**trained) | {"mask_mod": lambda b, h, q_idx, kv_idx: kv_idx < 100}

    attend = with_mods(partial(flashtrio.attention, softcap=3.0, version="portable"), options_of)
    for name, x in everything(attend, q, k, v, q, **rich_tensors()).items():
        assert x.isfinite().all(), name


def other_options(names):
    """The options that have no gradient, and those that have one."""
    bias = normal(1, HEADS, SEQLEN_Q, SEQLEN_K)
    blocks = torch.tensor([[[True, False], [True, True]], [[True, True], [False, True]]], device=DEVICE)
    fixed = {
        "causal": True,
        "window": (70, 9),
        "softcap": 3.0,
        "alibi_slopes": torch.rand(HEADS, device=DEVICE) / 8,
        "mask": torch.rand(BATCH, 1, SEQLEN_Q, SEQLEN_K, device=DEVICE) < 0.8,
        "block_mask": flashtrio.BlockMask(blocks[:, None]),
        "dropout_p": 0.2,
    }
    trained = {"bias": bias.masked_fill(bias < -1.5, -torch.inf).half(), "sinks": normal(HEADS)}
    return [{name: x for name, x in each.items() if name in names} for each in (fixed, trained)]


TOGETHER = ["causal softcap bias sinks", "window alibi_slopes dropout_p", "mask block_mask"]


@featured_versions
@pytest.mark.parametrize("names", TOGETHER)
def test_with_other_options(version, names):
    kernels_need_gpu(version, unless=version == 3 and names == TOGETHER[0])
    fixed, trained = other_options(names.split())
    check_mods(version, rich, *grouped(), rich_tensors() | trained, **fixed)


@pytest.mark.parametrize("name", " ".join(TOGETHER).split())
def test_with_each_other_option_alone(name):
    fixed, trained = other_options([name])
    check_mods("portable", rich, *grouped(), rich_tensors() | trained, **fixed)


def test_a_bias_by_row_gets_its_gradient_through_the_score_mod():
    """Without a score_mod, the softmax would cancel it."""
    check_mods("portable", rich, *grouped(), rich_tensors() | {"bias": normal(BATCH, 1, SEQLEN_Q, 1)})


def test_a_bias_of_minus_infinity_hides_a_key_from_any_score_mod():
    def options_of(gains):
        return {"score_mod": lambda score, b, h, q_idx, kv_idx: (score * gains[h]).tanh()}

    check_mods("portable", options_of, *grouped(), {"gains": normal(HEADS)} | other_options(["bias"])[1])


@featured_versions
def test_the_row_maximum_is_that_of_the_new_scores(version):
    kernels_need_gpu(version)
    (q, k, v), options = grouped(), rich(**rich_tensors())
    _, row_max = flashtrio.attention(q, k, v, return_max=True, version=version, **options)
    s = torch.einsum("bihd,bjhd->bhij", q.double(), k.double().repeat_interleave(HEADS // KV_HEADS, 2)) / 8
    indices = torch.meshgrid(*(torch.arange(size, device=DEVICE) for size in s.shape), indexing="ij")
    s = options["score_mod"](s, *indices).masked_fill(~options["mask_mod"](*indices), -torch.inf)
    torch.testing.assert_close(row_max.double(), s.amax(3), rtol=1e-5, atol=1e-4)


@featured_versions
def test_packed_sequences_count_from_their_own_start(version):
    cu_q, cu_k = bounds([131, 0, 9, 20, 5]), bounds([140, 4, 30, 11, 0])

    def one_by_one(q, k, v, score_mod, mask_mod, return_lse):
        parts = []
        for index, spans in enumerate(zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True)):
            own = q[None, slice(*spans[0])], k[None, slice(*spans[1])], v[None, slice(*spans[1])]
            shifted = {"score_mod": lambda score, b, *rest, index=index: score_mod(score, b + index, *rest)}
            parts.append(standard_attention(*own, causal=True, mask_mod=mask_mod, return_lse=True, **shifted))
        outs, lses = zip(*parts, strict=True)
        return torch.cat(outs, 1)[0], torch.cat(lses, 2)[0]

    q, k, v = packed_inputs(cu_q[-1], cu_k[-1], heads=2, kv_heads=1)
    compare_mods(varlen(cu_q, cu_k, causal=True, version=version), one_by_one, rich, q, k, v, **rich_tensors(5))


@featured_versions
@pytest.mark.parametrize("low", [torch.finfo(torch.float32).min, -torch.inf], ids=["finfo.min", "-inf"])
def test_a_row_of_the_lowest_scores(version, low):
    """At finfo.min such a row takes the mean of all values, and at -inf it sees none."""
    kernels_need_gpu(version)

    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where((q_idx % 64 == 5) | (kv_idx < q_idx - 3), low, score)

    got, _ = check_mods(version, lambda: {"score_mod": score_mod}, *grouped())
    assert got["out"][:, 5].any() == (low != -torch.inf)
    assert not got["dq"][:, 5].any()


@featured_versions
def test_nan_from_a_score_mod_stays_behind_the_mask(version):
    """The logarithm is NaN or infinite for every hidden key, and so is the derivative in `gains`."""
    kernels_need_gpu(version)

    def options_of(gains, least):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score * gains[h] * torch.log((q_idx - kv_idx + 1).clamp(min=least)) / 4

        return {"score_mod": score_mod, "mask_mod": lambda b, h, q_idx, kv_idx: q_idx >= kv_idx}

    def attend(q, k, v, return_lse, gains):
        return flashtrio.attention(q, k, v, return_lse=return_lse, version=version, **options_of(gains, -5))

    def reference(q, k, v, return_lse, gains):
        return standard_attention(q, k, v, return_lse=return_lse, **options_of(gains, 1))

    compare_mods(attend, reference, dict, *grouped(), gains=normal(HEADS))


@featured_versions
def test_deterministic_calls_give_equal_bits(version):
    kernels_need_gpu(version)
    q, k, v = grouped(*((700, 900) if DEVICE == "cuda" else (SEQLEN_Q, SEQLEN_K)))
    trained, (dout, dlse) = rich_tensors(), incoming(q, v, True)
    check_mods(version, rich, q, k, v, trained, deterministic=True)
    attend = with_mods(partial(flashtrio.attention, deterministic=True, version=version), rich)
    first = everything(attend, q, k, v, dout, dlse, **trained)
    for _ in range(20 if DEVICE == "cuda" else 1):
        torch.testing.assert_close(everything(attend, q, k, v, dout, dlse, **trained), first, rtol=0, atol=0)

    alone = everything(attend, *(x[1:] for x in (q, k, v, dout, dlse)), **trained | {"gains": trained["gains"][1:]})
    for name in ("out", "lse", "dq", "dk", "dv"):
        assert torch.equal(alone[name], first[name][1:]), name


@needs_gpu
@fused_versions
@pytest.mark.parametrize("head_dim", [32, 96, 128, 192, 256])
def test_head_dims(version, head_dim):
    """Beyond 128, v3 takes only a mask_mod."""
    q, k, v = grouped(261, 391, head_dim, dtype=torch.bfloat16)
    if version == 3 and head_dim > 128:
        check_mods(version, partial(looked_up, random_mask(BATCH, HEADS, 261, 391)), q, k, v)
    else:
        check_mods(version, rich, q, k, v, rich_tensors())


@needs_gpu
@featured_versions
def test_a_cuda_graph_reads_the_captured_tensors_anew(version):
    (q, k, v), trained = grouped(), rich_tensors()
    visible = random_mask(BATCH, HEADS, SEQLEN_Q, SEQLEN_K)

    def options_of(**trained):
        return rich(**trained) | looked_up(visible)

    attend = with_mods(partial(flashtrio.attention, deterministic=True, version=version), options_of)
    step = partial(everything, attend, q, k, v, torch.randn_like(q), **trained)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph):
        replayed = step()
    for _ in range(2):
        visible.copy_(random_mask(BATCH, HEADS, SEQLEN_Q, SEQLEN_K))
        for x in trained.values():
            x.normal_()
        graph.replay()
        torch.testing.assert_close(replayed, step(), rtol=0, atol=0)


@needs_gpu
@fused_versions
def test_new_values_numbers_and_lengths_compile_nothing(version, monkeypatch):
    import triton

    from flashtrio.jit import driver

    def step(seqlen_q, seqlen_k, period):
        q, k, v = grouped(seqlen_q, seqlen_k)
        options_of = partial(rich, period=period, bend=1 / period)
        attend = with_mods(partial(flashtrio.attention, version=version), options_of)
        everything(attend, q, k, v, q, table=normal(HEADS, 41 + period), gains=normal(BATCH, HEADS))

    step(SEQLEN_Q, SEQLEN_K, 5)
    compiled, loaded = [], mock.Mock(wraps=driver.Kernel)
    monkeypatch.setattr(driver, "Kernel", loaded)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **info: compiled.append(info["repr"]))
    for period in range(1, 34):
        step(SEQLEN_Q, SEQLEN_K, period)
    assert (compiled, loaded.call_count) == ([], 0)
    # The length chooses among a few sizes of tile, as it does without mods.
    for seqlen_q, seqlen_k in torch.randint(1, 3000, (30, 2)).tolist():
        step(seqlen_q, seqlen_k, 5)
    assert len(compiled) <= 4, compiled
    assert max(Counter(call.args[1] for call in loaded.call_args_list).values(), default=0) <= 3


@needs_memory(8)
@fused_versions
def test_memory_is_linear(version):
    """One head's scores would take 4 GB as booleans, and 500 MB as bits."""
    seqlen = 2**16
    q, k, v = leaves(*grouped(seqlen, seqlen, batch=1, heads=2, kv_heads=1))
    table, gains = leaves(*rich_tensors().values())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = flashtrio.attention(q, k, v, version=version, **rich(table, gains))
    grads = torch.autograd.grad(out, (q, k, v, table, gains), torch.randn_like(out))
    assert torch.cuda.max_memory_allocated() - before < 24 * q.nbytes  # That is 400 MB.
    assert all(x.isfinite().all() for x in grads)

    def for_the_last_rows(mod):
        return lambda *arguments: mod(*arguments[:-2], arguments[-2] + seqlen - 16, arguments[-1])

    shifted = {name: for_the_last_rows(mod) for name, mod in rich(table, gains).items()}
    torch.testing.assert_close(out[:, -16:].double(), exact_attention(q[:, -16:], k, v, **shifted), rtol=0, atol=2e-4)
