"""Symbolic sizes and flags under torch.compile and torch.export, and torch's FLOP counter."""

import subprocess
import sys

import pytest
import torch
from support.backends import DEVICE
from support.checks import inputs, leaves
from support.varlen import bounds, packed_inputs, varlen
from torch.export import Dim, export
from torch.utils.flop_counter import FlopCounterMode

import flashtrio
from flashtrio.compat import flash_attn, flash_attn_3


def from_lengths(attend, q, cu_seqlens):
    longest = cu_seqlens.diff().max().item()
    return attend(q, q, q, cu_seqlens, cu_seqlens, longest, longest, causal=True)


@pytest.mark.parametrize(
    "attend",
    [flashtrio.attention_varlen, flash_attn.flash_attn_varlen_func, flash_attn_3.flash_attn_varlen_func],
    ids=["ours", "flash-attn 2", "FA3"],
)
def test_max_seqlen_may_come_from_a_tensor(attend):
    q = packed_inputs(9, 9, 8, torch.float64)[0].contiguous()
    torch.compiler.reset()
    compiled = torch.compile(from_lengths, backend="aot_eager", fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, error_on_recompile=True):
        for lengths in ([4, 5], [8, 1]):
            cu_seqlens = torch.tensor(bounds(lengths), dtype=torch.int32, device=DEVICE)
            torch.testing.assert_close(compiled(attend, q, cu_seqlens), from_lengths(attend, q, cu_seqlens))


def test_the_number_of_tokens_may_depend_on_the_data():
    def unpadded(x, real):
        tokens = x[real]
        cu_seqlens = torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)).int()
        return flashtrio.attention_varlen(tokens, tokens, tokens, cu_seqlens, cu_seqlens, x.shape[1], x.shape[1])

    (x,) = leaves(inputs(5, 5, 8, torch.float64)[0].contiguous())
    real = torch.arange(5, device=DEVICE) < torch.tensor([[3], [5]], device=DEVICE)
    torch.compiler.reset()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        outs = [f(x, real) for f in (torch.compile(unpadded, backend="aot_eager", fullgraph=True), unpadded)]
    torch.testing.assert_close(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), x) for out in outs))


def test_a_compiled_call_still_refuses_what_passes_the_limits():
    q = packed_inputs(4, 4, 8, torch.float64)[0]
    torch.compiler.reset()
    compiled = torch.compile(varlen([0, 4], [0, 4], -1), backend="eager", fullgraph=True)
    with pytest.raises(ValueError, match="max_seqlen_q must be at least 0"):
        compiled(q, q, q)


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        """The flag, the window and the scale all follow from sizes."""
        window = (k.shape[1] // 2, None)
        return flashtrio.attention(q, k, v, causal=q.shape[1] > 1, window=window, scale=q.shape[3] ** -0.25)


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_sizes_that_have_no_upper_bound(strict):
    axes = {0: Dim("batch"), 1: Dim("seqlen", min=2)}
    example = tuple(x.contiguous() for x in inputs(6, 6, 8, torch.float64))
    program = export(Layer(), example, dynamic_shapes=(axes, axes, axes), strict=strict).module()
    others = [x.contiguous() for x in inputs(37, 37, 8, torch.float64, batch=3)]
    assert torch.equal(program(*others), Layer()(*others))


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flops_are_counted_as_for_sdpa():
    q, k, v = leaves(*(x.contiguous() for x in inputs(32, 32, 64, torch.float64, batch=1, kv_heads=1)))
    assert flops_of(lambda: flashtrio.attention(q, k, v, causal=True)) == 524_288
    assert flops_of(flashtrio.attention(q, k, v).sum().backward) == 524_288 * 2.5
    assert flops_of(lambda: torch.func.jvp(flashtrio.attention, (q, k, v), (q, k, v))) == 524_288 * 3.5
    assert flops_of(lambda: flashtrio.attention(q, k[:, :8], v[:, :8, :, :16])) == 2 * 2 * 32 * 8 * (64 + 16)
    assert flops_of(lambda: varlen([0, 2, 32], [0, 5, 32])(q[0], k[0], v[0])) == 2 * 2 * (2 * 5 + 30 * 27) * 128


def test_the_first_counter_of_a_process_counts_and_the_reference_needs_no_import():
    code = """
import torch, flashtrio
from torch.utils.flop_counter import FlopCounterMode
q = torch.zeros(1, 32, 2, 64)
assert flashtrio.reference.exact_attention(q, q, q).shape == q.shape
with FlopCounterMode(display=False) as counter:
    flashtrio.attention(q, q, q)
assert counter.get_total_flops() == 524_288
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=flashtrio.__path__[0] + "/..")
