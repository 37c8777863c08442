"""`install`, as callers of torch's scaled_dot_product_attention see it."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.backends import DEVICE, GPU
from torch import nn
from torch.nn import attention as registry
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as imported_before

from flashtrio.api import dispatch
from flashtrio.compat import install

pytestmark = pytest.mark.filterwarnings("ignore:flash-attn.* is installed")
TOLERANCE = 2e-3 if GPU else 2e-5  # A GPU's convolutions round to TF32.


def qkv(shape=(2, 2, 9, 16), **how):
    return [torch.randn(shape, device=DEVICE, **how) for _ in range(3)]


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def counted(call):
    """The result, and how many of our kernels ran."""
    with mock.patch.object(dispatch, "launcher", wraps=dispatch.launcher) as launcher:
        return call(), launcher.call_count


def is_switched():
    return counted(lambda: attend(*qkv()))[1] == 1


def check(call, launches, tolerance=TOLERANCE):
    """`call` gives torch's result under `install`, and is torch's own again afterwards."""
    want = call()
    with install():
        got, inside = counted(call)
    assert (inside, counted(call)[1]) == (launches, 0)
    torch.testing.assert_close(got, want, atol=tolerance, rtol=tolerance)


def with_gradients(function, *tensors):
    out = function(*tensors)
    return out, *torch.autograd.grad(out.square().sum(), tensors)


def test_both_passes_run_on_our_kernels():
    tensors = qkv(requires_grad=True)
    check(lambda: with_gradients(attend, *tensors), 2)


def test_a_name_that_was_imported_before_takes_every_keyword():
    (q, k, v), mask = qkv(), torch.randn(9, 9, device=DEVICE)
    options = {"attn_mask": mask, "dropout_p": 0.0, "is_causal": False, "scale": 0.3, "enable_gqa": True}
    check(lambda: imported_before(query=q, key=k[:, :1], value=v[:, :1], **options), 1)


@pytest.mark.parametrize(
    ("mode", "launches", "tolerance"),
    [
        (torch.inference_mode, 1, TOLERANCE),
        (lambda: torch.device(DEVICE), 1, TOLERANCE),
        (lambda: torch.autocast(DEVICE, torch.bfloat16), 1, 3e-2),
        (lambda: sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]), 1, TOLERANCE),
        (lambda: sdpa_kernel(SDPBackend.MATH), 0, 0),
    ],
    ids=["inference", "default-device", "autocast", "flash-allowed", "math-only"],
)
def test_modes(mode, launches, tolerance):
    tensors = qkv((2, 2, 40, 16))

    def call():
        with mode():
            return attend(*tensors)

    check(call, launches, tolerance)


def test_other_threads_are_switched_too():
    with ThreadPoolExecutor(1) as pool, install():
        assert pool.submit(is_switched).result()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["heads", "tokens", "tokens-first"])
def test_the_output_is_laid_out_as_the_query_is(order):
    fused = torch.randn([(2, 4, 9, 48)[axis] for axis in order], device=DEVICE)
    q, k, v = fused.movedim((0, 1, 2, 3), order).chunk(3, -1)
    with install():
        assert attend(q, k, v).permute(order).is_contiguous()


@pytest.mark.parametrize("rule", ["causal_upper_left", "causal_lower_right"])
def test_a_causal_bias(rule):
    from torch.nn.attention import bias

    q, k, v = qkv()
    mask = getattr(bias, rule)(4, 9)
    in_torch = GPU and rule == "causal_lower_right"  # It calls torch's kernels by name.
    check(lambda: F.scaled_dot_product_attention(q[:, :, :4], k, v, mask), 0 if in_torch else 1)


def test_torchs_layers():
    layer = nn.TransformerEncoderLayer(32, 2, 32, dropout=0.0, batch_first=True, device=DEVICE)
    x = torch.randn(2, 9, 32, device=DEVICE)
    padding = torch.arange(9, device=DEVICE) >= torch.tensor([[9], [5]], device=DEVICE)
    check(lambda: layer(x, src_key_padding_mask=padding), 1)
    with torch.no_grad():
        check(lambda: layer.eval()(x, src_key_padding_mask=padding), 0)  # The fast path has its own attention.


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        out = super().__torch_function__(func, types, args, kwargs)
        return 2 * out.as_subclass(torch.Tensor) if func is F.scaled_dot_product_attention else out


def jagged(x):
    return torch.nested.nested_tensor([x[0].transpose(0, 1), x[1].transpose(0, 1)[:5]], layout=torch.jagged)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    "call",
    [
        lambda q, k, v: attend(q.as_subclass(Doubling), k, v),
        lambda *tensors: imported_before(*(jagged(x).transpose(1, 2) for x in tensors)).values(),
        lambda q, k, v: imported_before(q, k, v, scale=1e-35),
        lambda q, k, v: imported_before(q, k, v[..., :0]),
        lambda q, k, v: torch.func.grad(lambda q: imported_before(q, k, v, scale=1e-35).square().sum())(q),
    ],
    ids=["subclass", "jagged", "tiny-scale", "no-channels", "transformed"],
)
def test_torch_keeps_the_calls_that_are_not_ours(call):
    tensors = qkv()
    check(lambda: call(*tensors), 0)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.jacfwd, torch.func.hessian])
def test_the_transforms_of_torch_func_get_our_derivatives(transform):
    """torch's flash kernels have neither forward mode nor a second derivative."""
    q, k, v = (x.detach() for x in qkv())
    function = transform(lambda x: attend(q * x, k, v).square().sum())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        expected = function(q.new_ones(()))
    with install():
        torch.testing.assert_close(function(q.new_ones(())), expected, rtol=1e-3, atol=1e-3)


def test_a_bad_call_gets_torchs_error():
    q, k, v = qkv()
    with install(), pytest.raises(RuntimeError, match="Expected query, key, and value to have the same dtype"):
        attend(q, k.double(), v)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_and_pickle_still_know_the_function():
    tensors = qkv()
    check(lambda: pickle.loads(pickle.dumps(F.scaled_dot_product_attention))(*tensors), 1)
    check(lambda: torch.jit.script(attend)(*tensors), 1)


def test_a_compiled_function_follows_both_ends():
    tensors, compiled = qkv(requires_grad=True), torch.compile(attend, backend="aot_eager", fullgraph=True)
    check(lambda: with_gradients(compiled, *tensors), 2)


def test_torch_keeps_a_size_that_depends_on_data():
    tensors = qkv()
    for x in tensors:
        torch._dynamo.decorators.mark_unbacked(x, 0, shape_id="batch")
    check(lambda: torch.compile(attend, backend="aot_eager", fullgraph=True)(*tensors), 0)


def test_graphs_on_disk_are_kept_apart():
    with torch.compiler.config.patch(cache_key_tag="mine"):
        with install():
            assert torch.compiler.config.cache_key_tag.startswith("mineflashtrio")
        assert torch.compiler.config.cache_key_tag == "mine"


def test_an_exported_program_does_not_depend_on_us():
    class Attend(nn.Module):
        def forward(self, q, k, v):
            return attend(q, k, v)

    with install():
        program = torch.export.export(Attend(), tuple(qkv())).run_decompositions()
    assert "flashtrio" not in str(program.graph)


def test_an_exception_undoes_it():
    with pytest.raises(KeyError), install():
        assert is_switched()
        raise KeyError
    assert not is_switched()
    assert registry.current_flash_attention_impl() is None


@pytest.mark.parametrize("order", [1, -1], ids=["oldest-first", "newest-first"])
def test_it_lasts_until_every_installation_is_undone(order):
    with install() as one, install() as other:
        first, last = (one, other)[::order]
        first.undo()
        first.undo()
        assert is_switched()
        last.undo()
        assert not is_switched()


def test_torchs_registry_switches_it_and_gets_its_former_choice_back():
    registry.register_flash_attention_impl("another", register_fn=mock.Mock)
    try:
        registry.activate_flash_attention_impl("flashtrio")
        assert is_switched()
        registry.activate_flash_attention_impl("another")
        assert not is_switched()
        with install():
            assert registry.current_flash_attention_impl() == "flashtrio"
        assert registry.current_flash_attention_impl() == "another"
    finally:
        registry.restore_flash_attention_impl()


def weight_gradients(model, out):
    return out, *torch.autograd.grad(out.square().mean(), list(model.parameters()))


def test_a_timm_model():
    timm = pytest.importorskip("timm")
    model = timm.create_model("vit_tiny_patch16_224", img_size=48, embed_dim=32, num_heads=2, depth=2).to(DEVICE)
    images = torch.randn(2, 3, 48, 48, device=DEVICE)
    check(lambda: weight_gradients(model, model(images)), 4)


def test_a_diffusers_model():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32,), down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), layers_per_block=1,
        cross_attention_dim=16, attention_head_dim=2,
    ).to(DEVICE)  # fmt: skip
    latents, text = torch.randn(2, 4, 4, 4, device=DEVICE), torch.randn(2, 5, 16, device=DEVICE)
    seen = torch.arange(5, device=DEVICE) < torch.tensor([[5], [3]], device=DEVICE)
    check(lambda: weight_gradients(model, model(latents, 7, text, encoder_attention_mask=seen).sample), 4)
