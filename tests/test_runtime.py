"""Living inside PyTorch: the ops' registration, compilation, graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from backends import DEVICE, V1, V2, V3, every_version, needs_gpu
from checks import everything, inputs, leaves

import flashtrio
from flashtrio.api import ops
from flashtrio.api.choice import name_of


@every_version
def test_opcheck(version):
    q, k, v = leaves(*(x.contiguous() for x in inputs(20, 24, kv_heads=1)))
    results = torch.library.opcheck(
        ops.forward, (q, k, v, None, None, 0.125, True, 0.0, name_of(version)), rtol=2e-3, atol=1e-3
    )
    assert set(results.values()) == {"SUCCESS"}


@every_version
def test_torch_compile(version):
    q, k, v = inputs(20, 24)
    attend, dout = partial(flashtrio.attention, causal=True, version=version), torch.randn_like(q)
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(everything(compiled, q, k, v, dout), everything(attend, q, k, v, dout))


def test_a_second_derivative_raises():
    q, k, v = leaves(*inputs(4, 4))
    (dq,) = torch.autograd.grad(flashtrio.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match=r"flashtrio\.backward"):
        dq.sum().backward()


def test_forward_mode_raises_and_does_not_give_zero():
    q, k, v = (x.contiguous() for x in inputs(4, 4))
    with pytest.raises(ValueError, match="v carries a forward-mode tangent"):
        torch.func.jvp(partial(flashtrio.attention, q, k), (v,), (v,))


def test_autocast_does_not_narrow_portable():
    q, k, v = inputs(40, 40, dtype=torch.float32)
    expected = flashtrio.attention(q, k, v, version="portable")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert torch.equal(flashtrio.attention(q, k, v, version="portable"), expected)


@needs_gpu
@every_version
def test_a_cuda_graph_replays_on_new_values(version):
    q, k, v = inputs(256, 256, 128, batch=9, heads=16)
    attend, dout = partial(flashtrio.attention, causal=True, version=version), torch.randn_like(q)
    everything(attend, q, k, v, dout)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = everything(attend, q, k, v, dout)
    for _ in range(2):
        q.normal_(), v.normal_()
        graph.replay()
        torch.testing.assert_close(captured, everything(attend, q, k, v, dout))


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2])
def test_each_replay_draws_new_dropout(version):
    attend = partial(flashtrio.attention, *inputs(64, 64), dropout_p=0.5, version=version)
    attend()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = attend()
    graph.replay()
    first = out.clone()
    graph.replay()
    assert not torch.equal(out, first)


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_new_threads_on_their_own_streams(version):
    q, k, v = inputs(600, 600, batch=8, heads=8)
    expected = flashtrio.attention(q, k, v, causal=True, version=version)
    torch.cuda.synchronize()

    def work(stream):
        with torch.cuda.stream(stream):
            outs = [flashtrio.attention(q, k, v, causal=True, version=version) for _ in range(20)]
            return all(torch.equal(out, expected) for out in outs)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [None, *(torch.cuda.Stream() for _ in range(3))]))


@needs_gpu
@every_version
def test_nothing_synchronises_with_the_host(version):
    q, k, v = inputs(70, 70)
    attend, dout = partial(flashtrio.attention, causal=True, version=version), torch.randn_like(q)
    expected = everything(attend, q, k, v, dout)
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = everything(attend, q, k, v, dout)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(got, expected)


@needs_gpu
@pytest.mark.parametrize("version", [V1, V2, V3])
def test_new_lengths_do_not_compile_again(version, monkeypatch):
    import triton

    from flashtrio.v3.forward import _kernel

    compiled, loaded_before = [], _kernel.cache_info().currsize
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    for seqlen_q, seqlen_k in [(1, n) for n in range(1, 301)] + torch.randint(1, 3000, (50, 2)).tolist():
        q, k, v = inputs(seqlen_q, seqlen_k)
        everything(partial(flashtrio.attention, version=version), q, k, v, q)
    assert len(compiled) <= 4, compiled
    assert _kernel.cache_info().currsize - loaded_before <= 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_version
def test_the_launch_goes_to_the_tensors_device(version):
    q, k, v = inputs(70, 70)
    expected = flashtrio.attention(q, k, v, version=version)
    out = flashtrio.attention(*(x.to("cuda:1") for x in (q, k, v)), version=version)
    assert (out.device.index, torch.cuda.current_device()) == (1, 0)
    torch.testing.assert_close(out.to("cuda:0"), expected)
