"""What is peculiar to score_mod and mask_mod in v2: the generated functions, and the routes of the gradients."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, runs_triton
from support.checks import assert_within_rule, check, compare, everything, incoming, inputs

import flashtrio
from flashtrio.api.checks import checked_params
from flashtrio.api.platform import installed
from flashtrio.reference import standard_attention

pytestmark = [runs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # The interpreter's NumPy meets NaN.

if installed("triton"):
    import triton
    import triton.language as tl
    from triton.backends.compiler import BaseBackend
    from triton.runtime.jit import native_specialize_impl

    from flashtrio.triton_common.mods import Arguments, mod_options
    from flashtrio.v2 import backward as v2_backward
    from flashtrio.v2 import forward as v2_forward
    from flashtrio.v2.bias_gradient import gradient_of_bias

    @triton.jit
    def evaluate(Scores, SIZE: tl.constexpr, mods):
        """Applies score_mod in place to one tile, in head 2 of sequence 1."""
        rows, cols = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
        one = tl.full((1, 1), 1, tl.int32)
        at = Scores + rows * SIZE + cols
        tl.store(at, mods.SCORE(mods, Arguments(tl.load(at), one, one + 1, rows, cols)))


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def params_for(**options):
    x = torch.zeros(1, 1, 1, 16, device=DEVICE)
    return checked_params(x, x, **options)


def evaluated(score_mod):
    """What the generated function gives, and what torch does."""
    scores, tokens = random(32, 32), torch.arange(32, device=DEVICE)
    expected = score_mod(scores, tokens[1], tokens[2], tokens[:, None], tokens)
    evaluate[(1,)](scores, 32, **mod_options(params_for(score_mod=score_mod), torch.float32))
    return scores, expected.float().expand(32, 32)


WHOLE = {
    "floor division": lambda s, b, h, i, j: (i - j) // 3 + (i - j) // -5 * 100 + (i - 9) % (2 * j - 31) * 10000,
    "shifts": lambda s, b, h, i, j: ((i - 16) << 3 * j) % 1001 + ((i.long() - 16) >> 3 * j - 3),
    "bits": lambda s, b, h, i, j: (i & j) + (i | b) * (~i ^ h) + ((i < j) ^ (i == 3) | (j <= 7) & (i > 2)),
    "long numbers": lambda s, b, h, i, j: (i * -(2**40 + 2**31 + 3) + j + (2**63 - 99)) % 1009,
    "extremes": lambda s, b, h, i, j: torch.minimum(i, j) - (i - j).abs().clamp(min=4),
    "casts": lambda s, b, h, i, j: (s * 9).int() + s.floor().bool() + (i - j).bool().float(),
    "buckets": lambda s, b, h, i, j: (torch.log2((i * 32 + j + 1) / 8) * 4).floor() + (i * 7.0 / (j + 1)).long(),
    "beyond float32": lambda s, b, h, i, j: torch.where(i < j, s, s + torch.finfo(torch.float64).min),
}


@pytest.mark.parametrize("name", WHOLE)
def test_whole_numbers_are_torchs(name):
    assert torch.equal(*evaluated(WHOLE[name]))


@pytest.mark.parametrize("name", ["exp", "exp2", "log", "log2", "sqrt", "tanh", "sigmoid", "sin", "cos", "erf"])
def test_a_function_keeps_float32s_digits(name):
    got, expected = evaluated(lambda s, b, h, i, j: getattr(torch, name)(s * 9))
    torch.testing.assert_close(got, expected, rtol=5e-7, atol=1e-7, equal_nan=True)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int8", "int16", "int32", "int64", "half", "bfloat16"])
def test_a_captured_tensor_may_have_any_dtype_and_layout(dtype):
    table = torch.randint(-99, 99, (41, 5), device=DEVICE).to(getattr(torch, dtype))[1:, 1:].T
    number = table[1, 1]
    assert torch.equal(*evaluated(lambda s, b, h, i, j: table[h, i - j].float() + number.float()))


def test_an_index_outside_the_tensor_reads_its_last_element():
    table, scores = random(5), random(32, 32)
    params = params_for(score_mod=lambda s, b, h, i, j: table[(j - 16) + (i > 0) * 2**32])
    evaluate[(1,)](scores, 32, **mod_options(params, torch.float32))
    assert torch.equal(scores[0, 11:21], table.repeat(2))
    scores[0, 11:21] = table[-1]
    assert (scores == table[-1]).all()


def test_new_numbers_lengths_and_addresses_compile_nothing():
    def variant(table, shift, factor):
        params = params_for(score_mod=lambda s, b, h, i, j: s * factor + table[h, i - j + shift])
        mods = mod_options(params, torch.float16, table)["mods"]
        numbers = mods.captured, mods.integers, mods.reals
        return mods[:4], native_specialize_impl(BaseBackend, numbers, False, True, True)

    cases = (random(1, 1), 1, 1.0), (random(16, 32).T, 16, 0.0), (random(3, 8)[1:, 1:], -(2**29), 1e300)
    first, *others = (variant(table.requires_grad_(), *numbers) for table, *numbers in cases)
    assert others == [first, first]


def with_table(attend, score_mod):
    """`attend`, with a trained table as a keyword. `compare` judges a gradient that is named `bias` by q's dtype."""
    return lambda q, k, v, bias, **options: attend(q, k, v, score_mod=partial(score_mod, bias), **options)


PLACES = {
    "head": lambda table, s, b, h, i, j: s * table[h, 0],
    "query": lambda table, s, b, h, i, j: s * table[b, i],
    "key": lambda table, s, b, h, i, j: s + table[h, j],
    "distance": lambda table, s, b, h, i, j: s + table[h, (i - j).clamp(-5, 5)] * table[b, 9],
}


@pytest.mark.parametrize("name", PLACES)
def test_a_trained_table_is_summed_by_place(name):
    q, k, v = inputs(70, 140, 16, kv_heads=1)
    ours = with_table(partial(flashtrio.attention, version=2), PLACES[name])
    compare(ours, with_table(standard_attention, PLACES[name]), q, k, v, *incoming(q, v, True), bias=random(2, 140))


def test_halves_share_the_trained_gradient_and_none_is_made_without_trained(monkeypatch):
    q, k, v = inputs(9, 20, 16, torch.float32, batch=1, heads=1, value_dim=272)
    first, second = random(3).requires_grad_(), random(20).requires_grad_()
    params = checked_params(q, k, score_mod=lambda s, b, h, i, j: s * first[b + 1] + second[j])
    call = incoming(q, v, False)[0], None, q, k, v, v2_forward.forward(q, k, v, params)
    whole = v2_backward.backward(*call, params)
    assert (whole.dtrained != 0).tolist() == [False, True, False] + [True] * 20
    assert v2_backward.backward(*call, params._replace(trained=None)).dtrained is None
    monkeypatch.setattr(v2_backward, "needs_halves", lambda head_dim, v_dim, dtype, hopper: v_dim > 256)
    torch.testing.assert_close(v2_backward.backward(*call, params).dtrained, whole.dtrained, rtol=1e-4, atol=1e-4)


def bent(s, b, h, i, j):
    return torch.tanh(s) * (h + 2) + b * j / 50


@pytest.mark.parametrize("shape", [(1, 2, 40, 70), (2, 1, 1, 70), (1, 2, 40, 1), (2, 1, 1, 1)], ids=str)
def test_each_route_of_a_bias_gradient_passes_through_the_slope(shape):
    bias = random(*shape).masked_fill(random(*shape) > 1, -torch.inf)
    check(2, *inputs(40, 70, 16), bias=bias, score_mod=bent, softcap=5.0, causal=True, through_lse=True)


@pytest.mark.parametrize(("dtype", "deterministic"), [(torch.float16, False), (torch.float32, True)])
def test_nan_at_hidden_pairs_and_in_unseen_keys_changes_nothing(dtype, deterministic):
    q, k, v = inputs(20, 40, 16, dtype, batch=1)
    dout, bias = incoming(q, v, False)[0], random(1, 1, 20, 40)
    attend = partial(
        flashtrio.attention, version=2, deterministic=deterministic, softcap=5.0,
        score_mod=lambda s, b, h, i, j: s * (i - j + 1).sqrt() * (20 - i).sqrt() / 9,
        mask_mod=lambda b, h, i, j: (j <= i) & (j != 3),
    )  # fmt: skip
    clean = everything(attend, q, k, v, dout, bias=bias)
    for x in (k, v):
        x[:, 3], x[:, 20:] = torch.inf, torch.nan
    torch.testing.assert_close(everything(attend, q, k, v, dout, bias=bias), clean)
    k[:, 19, :, 0] = torch.nan
    assert everything(attend, q, k, v, dout)["dq"][0].isnan().all(2).all(1).tolist() == [False] * 19 + [True]


def test_forward_mode_keeps_out_unseen_keys():
    primals, tangents = inputs(20, 40, 16, batch=1), inputs(20, 40, 16, batch=1)

    def tangent_of(attend, dtype):
        attend = partial(attend, mask_mod=lambda b, h, i, j: j <= i + h)
        return torch.func.jvp(attend, *(tuple(x.to(dtype) for x in each) for each in (primals, tangents)))[1]

    standard, exact = (tangent_of(standard_attention, dtype) for dtype in (torch.float16, torch.float64))
    for x in (*primals[1:], *tangents[1:]):
        x[:, 21:] = torch.nan
    assert_within_rule("tangent", tangent_of(partial(flashtrio.attention, version=2), torch.float16), standard, exact)


def test_packed_sequences_count_their_own_tokens():
    (q,), (k,), (v,) = inputs(50, 50, 16, batch=1)
    bounds = torch.tensor([0, 20, 20, 50], dtype=torch.int32, device=DEVICE)
    mods = {"score_mod": bent, "mask_mod": lambda b, h, i, j: (i + 2 * j + b) % 3 > 0}
    out = flashtrio.attention_varlen(q, k, v, bounds, bounds, 30, 30, version=2, **mods)
    batch = [x[20:].expand(3, -1, -1, -1) for x in (q, k, v)]
    exact = standard_attention(*(x.double() for x in batch), **mods)
    assert_within_rule("out", out[20:], standard_attention(*batch, **mods)[2], exact[2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_bias_gradient_alone_takes_any_m(dtype):
    q, k, v = inputs(140, 40, 16, dtype, kv_heads=1)
    options = {"causal": True, "score_mod": bent}
    bias, (dout, dlse) = random(1, 2, 140, 40), incoming(q, v, True)
    standard = everything(partial(standard_attention, **options), q, k, v, dout, dlse, bias=bias)
    wide = (x.double() for x in (q, k, v))
    exact = everything(partial(standard_attention, **options), *wide, dout, dlse, bias=bias.double())
    m = exact["lse"].floor() - 3
    stats = torch.stack([m, (exact["lse"] - m).exp().nan_to_num(0)], 2).float()
    delta = ((dout * exact["out"]).sum(3).mT - dlse).float()
    got = gradient_of_bias(dout, q, k, v, stats, delta, checked_params(q, k, bias=bias, **options))
    assert_within_rule("dbias", got, standard["dbias"], exact["dbias"], q)
