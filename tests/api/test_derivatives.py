"""Forward mode and second derivatives, by every route that torch has to them."""

from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, GPU, V2, both_halves, causal_or_not, every_version, kernels_need_gpu
from support.checks import assert_within_rule, fresh_memory_is_nan, inputs, leaves, next_dropout_choice, spelled_out
from support.features import random
from support.varlen import bounds, varlen
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.utils.checkpoint import checkpoint

import flashtrio
from flashtrio.api import dispatch
from flashtrio.compat.flash_attn import flash_attn_func
from flashtrio.portable import scores
from flashtrio.reference import standard_attention

double = partial(random, dtype=torch.float64)


def small(seqlen_q=3, seqlen_k=4, batch=1):
    return [x.contiguous() for x in inputs(seqlen_q, seqlen_k, 2, torch.float64, batch, kv_heads=1, value_dim=3)]


def with_trained(attend, **options):
    return lambda q, k, v, bias=None, sinks=None: attend(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)


def seeded(function):
    def run(*tensors):
        torch.manual_seed(1)
        return function(*tensors)

    return run


def assert_passes_torchs_checks(function, tensors, batched=True):
    checks = {"fast_mode": True, "check_batched_grad": batched, "nondet_tol": 1e-12}
    assert gradcheck(function, leaves(*tensors), check_forward_ad=True, check_batched_forward_grad=batched, **checks)
    assert gradgradcheck(function, leaves(*tensors), check_fwd_over_rev=True, **checks)


@causal_or_not
def test_gradcheck_and_gradgradcheck(causal):
    assert_passes_torchs_checks(partial(flashtrio.attention, causal=causal, return_lse=True), small())


@pytest.mark.parametrize("bias_shape", [(2, 2, 3, 4), (4,), (3, 1)], ids=str)
def test_gradcheck_and_gradgradcheck_with_every_option(bias_shape):
    options = {"window": (2, 1), "softcap": 1.5, "alibi_slopes": double(2).abs(), "scale": -0.7, "dropout_p": 0.3}
    attend = with_trained(flashtrio.attention, mask=random(3, 4) > -0.5, **options)
    assert_passes_torchs_checks(seeded(attend), [*small(batch=2), double(*bias_shape), double(2)], batched=False)


def test_gradcheck_and_gradgradcheck_of_packed_sequences():
    """One sequence has no keys, one has no queries, and the last token is in none."""
    options = {"causal": True, "softcap": 1.5, "dropout_p": 0.3, "return_lse": True}
    packed = varlen(bounds([2, 1, 0, 3]), bounds([3, 0, 2, 2]), **options)

    def attend(q, k, v, sinks):
        return packed(q, k, v, sinks=sinks)

    assert_passes_torchs_checks(seeded(attend), [*(x[0] for x in small(7, 8)), double(2)], batched=False)


def scalar(attend):
    """A function of one vector that reaches every differentiable input, and both outputs."""
    tensors = [*small(), double(3, 4), double(2)]
    mixing = [double(*x.shape, 3) for x in tensors]
    attend = with_trained(attend, causal=True, softcap=2.0)

    def function(x):
        out, lse = attend(*(each + (matrix @ x).sin() for each, matrix in zip(tensors, mixing, strict=True)))
        return out.sin().sum() + lse.square().sum()

    return function


def by_duals(f, x):
    with forward_ad.dual_level():
        (dual,) = leaves(x)
        dual = forward_ad.make_dual(dual, x.cos())
        return forward_ad.unpack_dual(torch.autograd.grad(f(dual), dual)[0]).tangent


def through_a_tangent(f, x):
    (x,) = leaves(x)
    value, tangent = jvp(f, (x,), (x.cos(),))
    return torch.autograd.grad(value * tangent, x)


def penalty(f, x):
    (x,) = leaves(x)
    (gradient,) = torch.autograd.grad(f(x), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


ROUTES = {
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "linearize": lambda f, x: torch.func.linearize(f, x)[1](x.cos()),
    "jvp of vmap": lambda f, x: jvp(vmap(f), (torch.stack([x, -x]),), (torch.stack([x, x]),)),
    "hessian": lambda f, x: hessian(f)(x),
    "jacrev of jacrev": lambda f, x: jacrev(jacrev(f))(x),
    "jacrev of jacfwd": lambda f, x: jacrev(jacfwd(f))(x),
    "jacfwd of jacfwd": lambda f, x: jacfwd(jacfwd(f))(x),
    "functional.jvp": lambda f, x: functional.jvp(f, x, x.cos()),
    "functional.hvp": lambda f, x: functional.hvp(f, x, x.cos()),
    "functional.vhp": lambda f, x: functional.vhp(f, x, x.cos()),
    "functional.hessian": lambda f, x: functional.hessian(f, x, vectorize=True),
    "duals": by_duals,
    "training through a tangent": through_a_tangent,
    "gradient penalty": penalty,
    "checkpointed penalty": lambda f, x: penalty(partial(checkpoint, f, use_reentrant=False), x),
    "penalty by the op": lambda f, x: penalty(lambda x: by_the_op(f, x), x),
}


def by_the_op(f, x):
    with torch.device(DEVICE):
        return f(x)


def written_out(q, k, v, bias, sinks, causal, softcap, return_lse):
    """Without the in-place steps of `standard_attention`, which not every route can follow."""
    s = softcap * (torch.einsum("bqhd,bkd->bhqk", q, k[:, :, 0]) / 2**0.5 / softcap).tanh() + bias
    weights = s.exp() * torch.ones_like(bias).tril(1)
    total = weights.sum(-1) + sinks.exp()[:, None]
    return torch.einsum("bhqk,bkd->bqhd", weights / total[..., None], v[:, :, 0]), total.log()


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_value(route):
    x, results = double(3), []
    for attend in (flashtrio.attention, written_out):
        torch.manual_seed(0)
        results.append(ROUTES[route](scalar(attend), x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("outer", [jacrev, jacfwd])
@pytest.mark.parametrize("middle", [jacrev, jacfwd])
@pytest.mark.parametrize("inner", [jacrev, jacfwd])
def test_a_third_derivative_raises_and_does_not_give_zero(outer, middle, inner):
    with pytest.raises(NotImplementedError, match="asks for a third"):
        outer(middle(inner(scalar(flashtrio.attention))))(double(3))


def test_forward_mode_compiles():
    q, k, v = small()

    def function(q, tangent):
        return jvp(lambda q: flashtrio.attention(q, k, v, causal=True), (q,), (tangent,))

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(q, q.cos()), function(q, q.cos()))
    (q,) = leaves(q)
    torch.testing.assert_close(*(torch.autograd.grad(f(q, q.cos())[1].square().sum(), q) for f in (compiled, function)))


class SelfAttention(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return x + self.attend(x, x, x)


def tangent_by_duals(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize("attend", [flashtrio.attention, partial(flashtrio.attention_with_kvcache, cache_seqlens=4)])
def test_an_exported_program_refuses_a_tangent_and_does_not_give_zero(attend):
    x = double(1, 4, 2, 8)
    program = torch.export.export(SelfAttention(attend), (x,)).module()
    for route in (lambda: jvp(program, (x,), (x,)), lambda: tangent_by_duals(program, x)):
        with pytest.raises(NotImplementedError, match="tangent reached a flashtrio op"):
            route()
    tangent = jvp(lambda y: y * program(x), (x,), (x,))[1]  # A frozen teacher gets no tangent.
    torch.testing.assert_close(tangent, x * program(x))


def test_duals_that_enter_a_compiled_function_are_carried_or_refused():
    """torch 2.11 traces the function without them, and later releases run it eagerly."""
    x, layer = double(1, 4, 2, 8), SelfAttention(flashtrio.attention)
    torch.compiler.reset()
    try:
        got = tangent_by_duals(torch.compile(layer, backend="aot_eager"), x)
    except NotImplementedError as error:
        assert "tangent reached a flashtrio op" in str(error)
    else:
        torch.testing.assert_close(got, tangent_by_duals(layer, x))


def test_a_gradient_penalty_inside_a_compiled_function():
    x, function = double(3), partial(penalty, scalar(flashtrio.attention))
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(function, backend="eager")(x), function(x))


def derivatives(attend, tensors, tangents, seeds, second):
    """The tangents of the results and, if `second`, of the gradients."""
    tensors, tangents = (tuple(x.contiguous() for x in each) for each in (tensors, tangents))
    results = dict(zip(("out", "lse"), jvp(attend, tensors, tangents)[1], strict=True))
    if second:
        tensors = leaves(*tensors)
        gradients = torch.autograd.grad(attend(*tensors), tensors, seeds, create_graph=True)
        results |= zip(("dq", "dk", "dv", "dsinks"), torch.autograd.grad(gradients, tensors, tangents), strict=False)
    return results


def check(version, tensors, second=True, block_mask=None, **options):
    """Holds the derivatives to the accuracy rule. A fourth tensor is the sinks."""
    q, k, v = tensors[:3]
    tangents = [torch.randn_like(x) for x in tensors]
    seeds = random(*q.shape[:3], v.shape[3], dtype=q.dtype), random(*q.shape[:3]).mT
    keep = next_dropout_choice(q, k, options["dropout_p"]) if "dropout_p" in options else None
    state = torch.cuda.get_rng_state() if GPU else torch.get_rng_state()

    def ours(q, k, v, sinks=None):
        (torch.cuda.set_rng_state if GPU else torch.set_rng_state)(state)
        more = {"block_mask": block_mask, "version": version, "sinks": sinks}
        return flashtrio.attention(q, k, v, return_lse=True, **more, **options)

    def reference(q, k, v, sinks=None):
        more = {} if block_mask is None else {"mask": spelled_out(block_mask, q.shape[1], k.shape[1])}
        out, lse = standard_attention(q, k, v, sinks=sinks, keep=keep, return_lse=True, **options | more)
        return out, lse.to(torch.promote_types(q.dtype, torch.float32))

    with fresh_memory_is_nan():
        got = derivatives(ours, tensors, tangents, seeds, second)
    standard = derivatives(reference, tensors, tangents, seeds, second)
    exact = derivatives(reference, *([x.double() for x in each] for each in (tensors, tangents, seeds)), second)
    for name in got:
        assert_within_rule(name, got[name], standard[name], exact[name], q)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(scores, "LARGEST_TILE", 32)


@every_version
@both_halves
def test_accuracy(version, dtype, small_tiles):
    kernels_need_gpu(version, unless=dtype == torch.float16)
    check(version, inputs(70, 130, dtype=dtype, batch=1, kv_heads=1), causal=True, dropout_p=0.2)


@pytest.mark.parametrize("spread", [1.0, 3.0])
def test_accuracy_in_float32(spread, small_tiles):
    check(None, inputs(70, 130, dtype=torch.float32, spread=spread))


OPTIONS = {
    "scores": lambda: {"window": (40, 9), "softcap": 3.0, "alibi_slopes": random(2).abs() / 8},
    "rows without keys": lambda: {"mask": (random(70, 1) > 0) & (random(70, 100) > 0)},
    "padding": lambda: {"mask": random(100) > 0},
    "bias": lambda: {"bias": random(70, 100)},
    "blocks": lambda: {"block_mask": flashtrio.BlockMask(random(1, 2, 3, 4) > 0, 32)},
}


@pytest.mark.parametrize("version", ["portable", V2])
@pytest.mark.parametrize("name", OPTIONS)
def test_accuracy_with_options(version, name, small_tiles):
    tensors = inputs(70, 100, 40, batch=1, value_dim=24) + [random(2)] * (name == "scores")
    check(version, tensors, second=version == "portable", **OPTIONS[name]())


@pytest.mark.parametrize("version", [V2])
@pytest.mark.parametrize("head_dim", [128, 256])
def test_the_kernel_at_other_head_dims(version, head_dim):
    check(version, inputs(*((1000, 1500) if GPU else (20, 70)), head_dim, batch=1, spread=1.5), False, causal=True)


@every_version
def test_a_tangent_is_accurate_where_keys_and_values_have_large_means(version):
    """It is then a small difference of two large terms, which a rounded O would spoil."""
    q, k, v = inputs(20, 600, batch=1, heads=1)
    tensors, zeros = (q.contiguous() / 8, k + 3, v + 5), torch.zeros_like(k)
    tangents = torch.ones_like(q), zeros, zeros
    got = jvp(partial(flashtrio.attention, version=version), tensors, tangents)[1]
    exact = jvp(standard_attention, *(tuple(x.double() for x in each) for each in (tensors, tangents)))[1]
    assert (got - exact).norm() < 0.08 * exact.norm()


@pytest.mark.parametrize("version", [V2])
def test_the_kernel_takes_packed_sequences(version):
    tensors = tuple(x[0].contiguous() for x in inputs(90, 90))
    attend = varlen(*[bounds([70, 0, 15])] * 2, causal=True)
    tangents = tuple(torch.randn_like(x) for x in tensors)
    with mock.patch.object(dispatch, "launcher", wraps=dispatch.launcher) as launcher:
        got, expected = (jvp(partial(attend, version=each), tensors, tangents) for each in (version, "portable"))
    assert launcher.call_args_list.count(mock.call("v2.tangent", "tangent")) == 1
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=4e-3)


@pytest.mark.parametrize("version", ["portable", V2])
def test_nan_in_a_hidden_key_reaches_no_tangent(version):
    q, k, v = (x.contiguous() for x in inputs(5, 9))
    mask = torch.arange(9, device=DEVICE) != 3
    attend = partial(flashtrio.attention, v=v, mask=mask, version=version)
    spoiled = k.masked_fill(~mask[:, None, None], torch.nan)
    assert torch.equal(jvp(attend, (q, spoiled), (q, spoiled))[1], jvp(attend, (q, k), (q, k))[1])


@pytest.mark.parametrize(("seqlen_q", "seqlen_k"), [(0, 4), (3, 0)])
def test_no_queries_or_no_keys(seqlen_q, seqlen_k):
    q, k, v = small(seqlen_q, seqlen_k)
    attend, sinks = partial(with_trained(flashtrio.attention), q, k, v, None), double(2)
    tout, tlse = jvp(attend, (sinks,), (sinks,))[1]
    assert not tout.any()
    assert torch.equal(tlse, sinks[:, None].expand(1, 2, seqlen_q))
    assert not hessian(lambda sinks: attend(sinks)[1].sum())(sinks).any()


def test_memory_is_linear():
    class Largest(torch.utils._python_dispatch.TorchDispatchMode):
        numel = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            Largest.numel = max(Largest.numel, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    def watched(x, function, *arguments):  # An op hides its inside from a mode that was entered outside it.
        with Largest():
            return function(*arguments)

    q, k, v = (x.contiguous() for x in inputs(1100, 1100, 2, torch.float32, batch=1, heads=1))
    with mock.patch("flashtrio.api.derivative_ops.on_device_of", watched):
        jvp(grad(lambda q: flashtrio.attention(q, k, v).square().sum()), (q,), (q,))
    assert Largest.numel == scores.LARGEST_TILE**2


def test_a_backward_is_linear_in_a_tangent_of_its_gradient():
    q, k, v = small()
    out, pull_back = vjp(flashtrio.attention, q, k, v)
    torch.testing.assert_close(jvp(pull_back, (out,), (out.cos(),))[1], pull_back(out.cos()))


REFUSED = {
    "alibi_slopes": lambda q, x: flashtrio.attention(q, q, q, alibi_slopes=x[0, 0, :, 0]),
    "q": lambda q, x: flashtrio.attention(x, q, q, fp8=True),
    "alibi_slopes carries": lambda q, x: flash_attn_func(q, q, q, alibi_slopes=x[0, 0, :, 0].float()),
    "a number": lambda q, x: flash_attn_func(q, q, q, softmax_scale=x[0, 0, 0, 0]),
    "k_cache": lambda q, x: flashtrio.attention_with_kvcache(q, x, q, 4),
    "sinks": lambda q, x: flashtrio.attention_with_kvcache(q, q, q, 4, sinks=x[0, 0, :, 0]),
    "rotary_sin": lambda q, x: flashtrio.attention_with_kvcache(
        q, q.clone(), q.clone(), 0, k=q, v=q, rotary_cos=q[0, :, 0, :8], rotary_sin=x[0, :, 0, :8]
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_tangent_that_would_be_dropped_is_refused(name):
    q = inputs(4, 4)[0].contiguous()
    with forward_ad.dual_level(), pytest.raises(ValueError, match=f"{name}.* a forward-mode tangent"):
        REFUSED[name](q, forward_ad.make_dual(q, q))


def test_a_ring_refuses_a_tangent_of_its_sinks():
    q = inputs(4, 4)[0].contiguous()
    with (
        mock.patch("flashtrio.ring.attention.Link", return_value=mock.Mock(size=1)),
        forward_ad.dual_level(),
        pytest.raises(ValueError, match="sinks carries a forward-mode tangent"),
    ):
        flashtrio.ring_attention(q, q, q, sinks=forward_ad.make_dual(random(2), random(2)))
