"""Living inside PyTorch: the ops and the road past them, compilation, graphs, streams and threads."""

import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from support.backends import (
    DEVICE,
    GPU,
    V1,
    V2,
    V3,
    every_version,
    featured_versions,
    kernels_need_gpu,
    name_of,
    needs_gpu,
    runs_v3,
)
from support.checks import everything, inputs, leaves
from support.features import batch_or_packed, captured, random, score_changes, with_everything
from support.varlen import bounds, packed_inputs, varlen
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import flashtrio
from flashtrio.api import ops
from flashtrio.api.ops import flattened
from flashtrio.params import AttentionParams

both_roads = pytest.mark.parametrize(
    "road", [contextlib.nullcontext, partial(torch.device, DEVICE)], ids=["direct", "op"]
)  # torch.device is a function mode


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return flashtrio.attention(q, k, v, causal=True)


@every_version
def test_opcheck(version):
    q, k, v = leaves(*(x.contiguous() for x in inputs(20, 24, kv_heads=1)))
    results = torch.library.opcheck(
        ops.forward,
        (q, k, v, *flattened(AttentionParams(0.125, causal=True, kernel=name_of(version)))),
        rtol=2e-3,
        atol=1e-3,
    )
    assert set(results.values()) == {"SUCCESS"}


def test_an_op_is_dispatched_again_only_if_something_lies_below_autograd():
    q, k, v = inputs(8, 8)
    flat, op = flattened(AttentionParams(0.125)), torch.ops.flashtrio.forward.default
    trained = leaves(q, k, v)
    with mock.patch.object(op, "redispatch", wraps=op.redispatch) as again:
        out = op(q, k, v, *flat)[0]
        with torch.no_grad():
            assert not op(*trained, *flat)[0].requires_grad
        assert again.call_count == 0
        assert op(*trained, *flat)[0].requires_grad
        assert again.call_count == 1
        negated = torch._neg_view(-q)
        assert torch.equal(op(negated, k, v, *flat)[0], out)
        with FakeTensorMode() as mode:
            assert op(*map(mode.from_tensor, (q, k, v)), *flat)[0].shape == out.shape
        assert again.call_count >= 3


def test_an_op_that_writes_still_tells_autograd():
    q, k, v = inputs(1, 1)
    caches = [x.repeat(1, 4, 1, 1) for x in (k, v)]
    with torch.device(DEVICE):  # A function mode sends the call through the ops.
        flashtrio.attention_with_kvcache(q, *caches, 2, k=k, v=v)
    assert all(cache._version > 0 for cache in caches)


@featured_versions
@batch_or_packed
def test_opcheck_with_every_option(version, packed):
    kernels_need_gpu(version)
    attend, tensors, trained = with_everything(version, packed)
    with mock.patch.object(ops.dispatch, "forward", wraps=ops.dispatch.forward) as call:
        attend(*tensors, **trained)
    q, k, v, options, _ = call.call_args.args
    options = options._replace(**{name: leaves(getattr(options, name))[0] for name in trained})
    results = torch.library.opcheck(ops.forward, (*leaves(q, k, v), *flattened(options)), rtol=2e-3, atol=1e-3)
    assert set(results.values()) == {"SUCCESS"}


@every_version
def test_torch_compile(version):
    q, k, v = inputs(20, 24)
    attend, dout = partial(flashtrio.attention, causal=True, version=version), torch.randn_like(q)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(everything(compiled, q, k, v, dout), everything(attend, q, k, v, dout))


@pytest.mark.parametrize("fp8", [False, pytest.param(True, marks=runs_v3)])
def test_a_dynamic_graph_takes_every_option(fp8, request):
    """Numbers become symbols there, and the blocks here are too small for v3 to be chosen."""
    q, k, v = inputs(20, 24, 40)
    options = {"fp8": True, "version": 3} if fp8 else {"dropout_p": 0.25, "mask": torch.rand(24, device=DEVICE) > 0.2}
    if fp8:
        request.getfixturevalue("hopper")
    else:
        options["block_mask"] = flashtrio.BlockMask.local(32, radius=0, block_size=16, device=DEVICE)
    attend, results = partial(flashtrio.attention, scale=-0.3, **options), []
    torch.compiler.reset()
    for function in (attend, torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)):
        torch.manual_seed(0)
        results.append(function(q, k, v))
    assert torch.equal(*results)


def compile_dynamic(function):
    how = {"options": {"compile_threads": 1}} if GPU else {"backend": "aot_eager"}  # Inductor, without its pool
    return torch.compile(function, fullgraph=True, dynamic=True, **how)


@batch_or_packed
def test_one_dynamic_graph_serves_every_window_and_packing(packed):
    torch.compiler.reset()
    compiled = compile_dynamic(flashtrio.attention_varlen if packed else flashtrio.attention)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, seqlen_q, seqlen_k, window in ((3, 20, 24, (9, 5)), (5, 7, 33, (13, 3))):
            attend, tensors, trained = with_everything(None, packed, batch, seqlen_q, seqlen_k, window=window)
            both = partial(compiled, **attend.keywords), attend
            got, expected = (everything(each, *tensors, tensors[0], **trained) for each in both)
            torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-3)


def test_a_dynamic_graph_takes_parameters_whose_sizes_are_fixed():
    tensors = inputs(20, 24, batch=3)
    fixed = {"bias": torch.randn(3, 2, 20, 24), "alibi_slopes": torch.rand(3, 2)}
    fixed = {name: torch.nn.Parameter(x.to(DEVICE), requires_grad=False) for name, x in fixed.items()}
    attend = partial(flashtrio.attention, version="portable")
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*tensors, **fixed), attend(*tensors, **fixed))


@featured_versions
def test_one_dynamic_graph_serves_every_size(version):
    attend = partial(flashtrio.attention, causal=True, deterministic=True, version=version)
    torch.compiler.reset()
    compiled = compile_dynamic(attend)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch, seqlen_q, seqlen_k in ((3, 20, 24), (2, 33, 7), (4, 5, 70)):
            q, k, v = (x.contiguous() for x in inputs(seqlen_q, seqlen_k, batch=batch, kv_heads=1))
            torch.testing.assert_close(everything(compiled, q, k, v, q), everything(attend, q, k, v, q), rtol=0, atol=0)


@every_version
def test_a_plain_call_skips_the_ops_and_gives_their_bits(version, monkeypatch):
    q, k, v = inputs(20, 24)
    attend = partial(flashtrio.attention, causal=True, deterministic=True, version=version)
    seeds = torch.randn_like(q), torch.randn(2, 2, 20, device=DEVICE)
    with torch.device(DEVICE):
        expected = everything(attend, q, k, v, *seeds)
    monkeypatch.delattr(ops, "forward")
    monkeypatch.delattr(ops, "backward")
    torch.testing.assert_close(everything(attend, q, k, v, *seeds), expected, rtol=0, atol=0)
    with torch.inference_mode():
        out = attend(torch.nn.Parameter(q), k, v)
    assert torch.equal(out, expected["out"])
    assert not out.requires_grad


@pytest.mark.parametrize("kind", [TorchDispatchMode, TorchFunctionMode])
def test_a_mode_sees_the_op(kind):
    seen = []

    def record(self, function, types, args=(), kwargs=None):
        seen.append(function)
        return function(*args, **kwargs or {})

    hook = "__torch_dispatch__" if kind is TorchDispatchMode else "__torch_function__"
    with type("Recorder", (kind,), {hook: record})():
        flashtrio.attention(*leaves(*inputs(4, 4))).sum().backward()
    assert torch.ops.flashtrio.forward.default in seen
    assert torch.ops.flashtrio.backward.default in seen or kind is TorchFunctionMode


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda module, tensors: torch.export.export(module, tensors).module(),
        lambda module, tensors: torch.jit.trace(module, tensors),
        lambda module, tensors: make_fx(module)(*tensors),
    ],
    ids=["export", "jit", "make_fx"],
)
def test_a_trace_records_the_op(trace):
    traced, others = trace(Attend(), tuple(inputs(4, 6))), inputs(4, 6)
    assert "flashtrio" in traced.code
    assert torch.equal(traced(*others), Attend()(*others))


def test_tensors_without_memory_get_shapes():
    shape = (1, 2**20, 2, 64)
    with FakeTensorMode():
        fake = torch.empty(shape, dtype=torch.float16, device=DEVICE)
    for x in leaves(fake, torch.empty(shape, device="meta")):
        (grad,) = torch.autograd.grad(flashtrio.attention(x, x, x).sum(), x)
        assert (type(grad), grad.device, grad.shape) == (type(x), x.device, shape)


def test_a_subclass_stays_one():
    class Tagged(torch.Tensor):
        pass

    q, k, v = inputs(4, 4)
    out = flashtrio.attention(q, k, v.as_subclass(Tagged))
    assert type(out) is Tagged
    assert torch.equal(out, flashtrio.attention(q, k, v))


@every_version
def test_lazily_negated_views(version):
    q, k, v = (x.contiguous() for x in inputs(4, 4))
    attend, negated = partial(flashtrio.attention, version=version), torch._neg_view
    torch.testing.assert_close(everything(attend, q, k, negated(v), q), everything(attend, q, k, -v, q))
    torch.testing.assert_close(everything(attend, q, k, v, negated(q)), everything(attend, q, k, v, -q))


@both_roads
def test_a_mask_changed_before_the_backward_is_noticed(road):
    mask = torch.ones(4, dtype=torch.bool, device=DEVICE)
    with road():
        out = flashtrio.attention(*leaves(*inputs(4, 4)), mask=mask, version="portable")
    mask.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@both_roads
@pytest.mark.parametrize("name", ["mask", "bias", "alibi_slopes", "k"])
def test_a_tensor_made_in_inference_mode_may_be_used_in_training(road, name):
    q, k, v = inputs(4, 4)
    given = {"k": k, "v": v, "mask": random(4) > -1, "bias": random(4, 4), "alibi_slopes": random(2)}
    with torch.inference_mode():
        cached = given[name].clone()

    def gradient(arguments):
        (leaf,) = leaves(q)
        with road():
            return torch.autograd.grad(flashtrio.attention(leaf, **arguments, version="portable").sum(), leaf)[0]

    assert torch.equal(gradient(given | {name: cached}), gradient(given))


@featured_versions
@batch_or_packed
def test_the_output_may_be_changed_in_place(version, packed):
    """As long as no backward needs it. Autograd would refuse at once if it were a view made inside the pass."""
    attend, tensors, trained = with_everything(version, packed)
    for result in attend(*leaves(*tensors), return_lse=True, **trained):
        assert not result.zero_().any()


@featured_versions
@batch_or_packed
@pytest.mark.parametrize("reentrant", [False, True], ids=["checkpoint", "reentrant"])
def test_checkpointing_with_every_option(version, packed, reentrant):
    kernels_need_gpu(version)
    attend, tensors, trained = with_everything(version, packed, dropout_p=0.25)

    def layer(q, k, v, *rest):
        return attend(q, k, v, **dict(zip(trained, rest, strict=True)))

    def gradients(function):
        torch.manual_seed(1)
        arguments = leaves(*tensors, *trained.values())
        function(*arguments).backward(tensors[0])
        return [x.grad for x in arguments]

    got = gradients(partial(checkpoint, layer, use_reentrant=reentrant))
    torch.testing.assert_close(got, gradients(layer), rtol=2e-3, atol=1e-3)


@both_roads
@featured_versions
def test_only_a_bias_or_only_sinks_are_trained(road, version):
    kernels_need_gpu(version)
    attend, tensors, trained = with_everything(version, packed=False)
    expected = everything(attend, *tensors, tensors[0], **trained)
    for name, x in trained.items():
        (x,) = leaves(x)
        with road():
            attend(*tensors, **trained | {name: x}).backward(tensors[0])
        torch.testing.assert_close(x.grad, expected[f"d{name}"], rtol=2e-3, atol=1e-3)


@needs_gpu
@every_version
def test_a_cuda_graph_replays_on_new_values(version):
    q, k, v = inputs(256, 256, 128, batch=9, heads=16)
    attend, dout = partial(flashtrio.attention, causal=True, version=version), torch.randn_like(q)
    graph, got = captured(partial(everything, attend, q, k, v, dout))
    for _ in range(2):
        q.normal_(), v.normal_()
        graph.replay()
        torch.testing.assert_close(got, everything(attend, q, k, v, dout))


@needs_gpu
@featured_versions
def test_a_cuda_graph_replays_on_new_lengths(version):
    q, k, v = packed_inputs(300, 300)
    dout, options = torch.randn_like(q), {"version": version, **score_changes(2)}
    attend, sinks = varlen([0, 100, 200, 300], [0, 100, 200, 300], 300, 300, **options), random(2)
    graph, got = captured(partial(everything, attend, q, k, v, dout, sinks=sinks))
    for cu_q, cu_k in (([0, 0, 290, 300], [0, 5, 140, 300]), ([3, 70, 71, 200], [0, 257, 258, 258])):
        fresh = varlen(cu_q, cu_k, 300, 300, **options)
        for name in ("cu_seqlens_q", "cu_seqlens_k"):
            attend.keywords[name].copy_(fresh.keywords[name])
        q.normal_(), sinks.normal_()
        graph.replay()
        torch.testing.assert_close(got, everything(fresh, q, k, v, dout, sinks=sinks), rtol=2e-3, atol=1e-3)


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_new_threads_on_their_own_streams(version):
    q, k, v = inputs(600, 600, batch=8, heads=8)
    attend = partial(flashtrio.attention, causal=True, deterministic=True, version=version)
    expected = everything(attend, q, k, v, q)
    torch.cuda.synchronize()

    def work(stream):
        with torch.cuda.stream(stream):
            runs = [everything(attend, q, k, v, q) for _ in range(20)]
            return all(torch.equal(run[name], expected[name]) for run in runs for name in run)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [None, *(torch.cuda.Stream() for _ in range(3))]))


@needs_gpu
@pytest.mark.parametrize(
    ("version", "fp8"), [pytest.param(3, fp8, marks=runs_v3) for fp8 in (False, True)] + [(2, False)]
)
def test_threads_on_cudas_per_thread_default_stream(version, fp8):
    """Its handle is 2 in every thread, and names another stream in each."""
    attend = partial(flashtrio.attention, causal=True, deterministic=True, fp8=fp8, version=version)
    cases = [inputs(seqlen, seqlen, batch=4, heads=8) for seqlen in (600, 900, 1300, 2000)]
    expected = [attend(*case) for case in cases]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.ExternalStream(2)):
            return [attend(*case) for _ in range(50)]

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(work, cases))
    torch.cuda.synchronize()
    assert all(torch.equal(out, right) for outs, right in zip(results, expected, strict=True) for out in outs)


@contextlib.contextmanager
def waiting_raises():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@every_version
def test_nothing_synchronises_with_the_host(version):
    q, k, v = inputs(70, 70)
    attend, dout = partial(flashtrio.attention, causal=True, version=version), torch.randn_like(q)
    expected = everything(attend, q, k, v, dout)
    with waiting_raises():
        got = everything(attend, q, k, v, dout)
    torch.testing.assert_close(got, expected)


@needs_gpu
@featured_versions
@batch_or_packed
def test_no_option_synchronises_with_the_host(version, packed):
    attend, tensors, trained = with_everything(version, packed, dropout_p=0.25)
    run = partial(everything, attend, *tensors, tensors[0], **trained)
    torch.manual_seed(1)
    expected = run()
    torch.manual_seed(1)
    with waiting_raises():
        got = run()
    torch.testing.assert_close(got, expected, rtol=2e-3, atol=1e-3)


@pytest.fixture
def few_compilations(monkeypatch):
    import triton

    from flashtrio.jit import driver

    compiled, loaded = [], mock.Mock(wraps=driver.Kernel)
    monkeypatch.setattr(driver, "Kernel", loaded)
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    yield
    assert len(compiled) <= 4, compiled
    assert max(Counter(call.args[1] for call in loaded.call_args_list).values(), default=0) <= 3


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_new_lengths_do_not_compile_again(version, few_compilations):
    for seqlen_q, seqlen_k in [(1, n) for n in range(1, 301)] + torch.randint(1, 3000, (50, 2)).tolist():
        q, k, v = inputs(seqlen_q, seqlen_k)
        everything(partial(flashtrio.attention, version=version), q, k, v, q)


@needs_gpu
@pytest.mark.parametrize("version", [V2, V3])
def test_new_windows_do_not_compile_again(version, few_compilations):
    for left, seqlen in enumerate(torch.randint(100, 3000, (50,)).tolist()):
        q, k, v = inputs(seqlen, seqlen)
        everything(partial(flashtrio.attention, window=(left, left % 17), version=version), q, k, v, q)


@needs_gpu
@pytest.mark.parametrize("version", [V2, V3])
def test_new_packed_lengths_do_not_compile_again(version, few_compilations):
    for batch in range(1, 50):
        cu_q, cu_k = map(bounds, torch.randint(1, 300, (2, batch)).tolist())
        q, k, v = packed_inputs(cu_q[-1], cu_k[-1])
        everything(varlen(cu_q, cu_k, version=version), q, k, v, q)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_version
def test_the_launch_goes_to_the_tensors_device(version):
    q, k, v = inputs(70, 70)
    expected = flashtrio.attention(q, k, v, version=version)
    out = flashtrio.attention(*(x.to("cuda:1") for x in (q, k, v)), version=version)
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(out.to("cuda:0"), expected)
