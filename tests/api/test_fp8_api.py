"""FP8's errors, which need no GPU, and its life inside PyTorch."""

from functools import partial

import pytest
import torch
from support.backends import DEVICE, needs_gpu
from support.fp8 import E4M3, normal, on_hopper

from flashtrio import attention, attention_fp8, explain, quantize_fp8
from flashtrio.api import fp8_ops

X = torch.zeros(2, 4, 4, 64, dtype=torch.bfloat16)
KV, X8 = X[:, :, :2], X.to(E4M3)
PLAIN = (X8, X8[:, :, :2], X8[:, :, :2])
LEAF = X.clone().requires_grad_()
every_kind = pytest.mark.parametrize("kind", ["quantised", "plain", "int8"])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: attention(X, X, X, fp8="int4"), ValueError, "fp8 must be True, False or 'int8', got 'int4'"),
        (lambda: explain(X, LEAF, X, fp8="int8", alibi_slopes=torch.ones(4)), ValueError, "takes no alibi_slopes"),
        (lambda: quantize_fp8(X, X, LEAF), ValueError, "v requires a gradient"),
        (lambda: attention_fp8((X8, LEAF.to(E4M3), X8)), ValueError, "k requires a gradient"),
        (lambda: attention_fp8(PLAIN, v_descale=torch.ones(2, requires_grad=True)), ValueError, "v_descale requires a"),
        (lambda: attention(X, X, X, fp8=True), ValueError, "needs a Hopper GPU .* are on cpu"),
        (lambda: attention_fp8(PLAIN), ValueError, "needs a Hopper GPU"),
        (lambda: attention(X, X, X, fp8=1), TypeError, "fp8 must be True, False or"),
        (lambda: attention(X, X, X, fp8=True, version=2), ValueError, "needs version=3 or None, got 2"),
        (lambda: attention(X, X, X, fp8=True, dropout_p=0.1), ValueError, "takes no dropout"),
        (lambda: attention(X, X, X, fp8=True, mask=torch.tensor(True)), ValueError, "takes no mask"),
        (lambda: attention(*PLAIN, fp8=True), TypeError, r"attention_fp8\(\(q, k, v\)\) takes e4m3"),
        (lambda: attention(*[X.float()] * 3, fp8=True), TypeError, "q must be float16 or bfloat16, got torch.float32"),
        (lambda: quantize_fp8(*[X.float()] * 3), TypeError, "q must be float16 or bfloat16, got torch.float32"),
        (lambda: quantize_fp8(*[X.repeat(1, 1, 1, 5)] * 3), ValueError, "head dims up to 256, not 320"),
        (lambda: quantize_fp8(X, KV, KV[..., :32]), ValueError, "v's head dim to be k's, 64, not 32"),
        (lambda: quantize_fp8(X, X, X, rotate=None), TypeError, "rotate must be True or False"),
        (lambda: quantize_fp8(X, X, X, block_scales=128), TypeError, "block_scales must be True or False"),
        (lambda: quantize_fp8(X, X, X, seed=0.5), TypeError, "seed must be an int"),
        (lambda: quantize_fp8(X, X, X, seed=-1), ValueError, "seed must be at least 0"),
        (lambda: attention_fp8(X8), TypeError, r"or a tuple \(q, k, v\) of e4m3 tensors, got Tensor"),
        (lambda: attention_fp8(PLAIN[:2]), TypeError, "got 2 items"),
        (lambda: attention_fp8((X, X, X)), TypeError, r"quantize_fp8\(q, k, v\) rounds 16-bit"),
        (
            lambda: attention_fp8([X.to(torch.float8_e5m2)] * 3),
            TypeError,
            "must be float8_e4m3fn, got torch.float8_e5m2",
        ),
        (lambda: attention_fp8(PLAIN, scale=torch.nan), ValueError, "scale must be finite"),
        (lambda: attention_fp8(PLAIN, q_descale=0.5), TypeError, "q_descale must be a torch.Tensor"),
        (lambda: attention_fp8(PLAIN, q_descale=torch.ones(2).half()), TypeError, "q_descale must be float32"),
        (lambda: attention_fp8(PLAIN, q_descale=torch.ones(2, device="meta")), ValueError, "must be on q's device"),
        (lambda: attention_fp8(PLAIN, q_descale=torch.ones(3, 2)), ValueError, r"\(batch, heads\) = \(2, 4\), got"),
        (lambda: attention_fp8(PLAIN, k_descale=torch.ones(2, 4)), ValueError, r"kv_heads\) = \(2, 2\), got \(2, 4\)"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


class TestOnHopper:
    pytestmark = on_hopper

    @staticmethod
    def call(kind, head_dim=128, **sizes):
        """A function of q, k and v, and its arguments."""
        tensors = [
            x.to(E4M3 if kind == "plain" else torch.bfloat16).to(DEVICE) for x in normal(40, 200, head_dim, **sizes)
        ]
        if kind == "plain":
            descale = torch.full((), 0.5, device=DEVICE)
            return lambda *x: attention_fp8(x, causal=True, k_descale=descale), tensors
        return partial(attention, causal=True, fp8="int8" if kind == "int8" else True), tensors

    def test_the_flag_is_the_two_functions(self):
        _, tensors = self.call("quantised")
        options = {"causal": True, "scale": 0.2, "return_lse": True}
        expected = attention_fp8(quantize_fp8(*tensors), **options)
        with torch.no_grad():
            got = attention(*(x.requires_grad_() for x in tensors), fp8=True, deterministic=True, version=3, **options)
            assert explain(*tensors, fp8=True).startswith("forward: v3 in FP8")
        torch.testing.assert_close(got, expected, rtol=0, atol=0)

    def test_a_descale_beside_block_scales_is_refused(self):
        with pytest.raises(ValueError, match="k_descale is for a tuple of e4m3 tensors"):
            attention_fp8(quantize_fp8(*self.call("quantised")[1]), k_descale=torch.ones((), device=DEVICE))

    def test_opcheck(self):
        _, tensors = self.call("quantised", 80)
        blocks, plain = quantize_fp8(*tensors)._blocks, [x.to(E4M3).view(torch.uint8) for x in tensors]
        for op, arguments in (
            (fp8_ops.quantize_op, (*tensors, True, True, 0)),
            (fp8_ops.forward_blocks_op, (blocks, 40, 200, 80, torch.bfloat16, 0.1, True)),
            (fp8_ops.forward_plain_op, (*plain, None, torch.ones(1, 1, device=DEVICE), None, 0.1, True)),
        ):
            assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}

    @every_kind
    def test_a_plain_call_skips_the_ops_and_gives_their_bits(self, kind, monkeypatch):
        attend, tensors = self.call(kind)
        with torch.device(DEVICE):  # a function mode
            expected = attend(*tensors)
        for op in ("attend_op", "quantize_op", "forward_blocks_op", "forward_plain_op"):
            monkeypatch.delattr(fp8_ops, op)
        assert torch.equal(attend(*tensors), expected)

    @every_kind
    def test_torch_compile(self, kind):
        attend, tensors = self.call(kind)
        torch.compiler.reset()
        assert torch.equal(torch.compile(attend, backend="aot_eager", fullgraph=True)(*tensors), attend(*tensors))

    @needs_gpu
    @every_kind
    def test_a_cuda_graph_replays_on_new_values(self, kind):
        attend, tensors = self.call(kind, batch=9, heads=32)
        attend(*tensors)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = attend(*tensors)
        for _ in range(2):
            tensors[2].copy_(torch.randn(tensors[2].shape))
            graph.replay()
            assert torch.equal(out, attend(*tensors))

    @needs_gpu
    @every_kind
    @pytest.mark.parametrize("head_dim", [64, 128, 256])
    def test_equal_bits_whichever_block_takes_a_job(self, kind, head_dim):
        one = [x.to(E4M3 if kind == "plain" else torch.bfloat16).cuda() for x in normal(2500, 2500, head_dim)]
        attend = self.call(kind)[0]
        expected, many = attend(*one), [x.expand(40, -1, -1, -1).contiguous() for x in one]
        assert all((attend(*many) == expected).all() for _ in range(20))
