"""A repeated decoding call goes straight to its prepared launches, also from a transformers layer."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from support.backends import DEVICE, GPU, runs_triton, runs_v3
from support.checks import check_forward, inputs
from support.features import random
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import flashtrio
from flashtrio._torch import allocator
from flashtrio.api import dispatch, plans, repeated

pytestmark = [runs_triton, runs_v3]
OPTIONS = {
    "causal": False, "scale": None, "window": None, "softcap": None, "mask": None, "dropout_p": 0.0,
    "deterministic": False, "version": None,
}  # fmt: skip


@pytest.fixture(autouse=True)
def decoding(hopper, monkeypatch):
    """Without a GPU, the CUDA kernel runs in the model of Hopper and the others in the interpreter."""
    if not GPU:
        monkeypatch.setattr(dispatch.platform, "triton_can_build", lambda: True)


def step(keys=40, **options):
    return inputs(1, keys, heads=2, kv_heads=1, dtype=torch.float16, **options)


def heads_first(tensors):
    return [x.transpose(1, 2) for x in tensors]


def decoder(q, k, v, causal, scale, window, softcap, mask, dropout_p, deterministic, version):
    others, options = () if mask is None else (mask,), (causal, scale, softcap, dropout_p, deterministic, False, False)
    plan = repeated.heads_first_plan(q, k, v, others, window, (*options, version))
    return plan and repeated.repeater(plan, q, k, v, others)


def decode_again(q, k, v, **options):
    decode = decoder(q, k, v, **options)
    return decode and decode(q, k, v)


@pytest.mark.parametrize("masked", [False, True], ids=["in CUDA", "in Triton"])
@pytest.mark.parametrize("keys", [40, 600], ids=["whole", "split"])
def test_a_repeated_step_is_right_on_new_tensors(keys, masked):
    masks = [random(2, 1, 1, keys) > 0 if masked else None for _ in range(2)]
    first, second = step(keys), step(keys)
    flashtrio.attention(*first, mask=masks[0])
    with mock.patch.object(dispatch, "forward", side_effect=AssertionError("the call had no prepared launch")):
        out = flashtrio.attention(*second, mask=masks[1])
        assert torch.equal(decode_again(*heads_first(second), **OPTIONS | {"mask": masks[1]}), out)
    plans.PLANS.clear()
    assert torch.equal(flashtrio.attention(*second, mask=masks[1]), out)
    check_forward(None, *second, mask=masks[1])

    alive = [weakref.ref(x) for x in (*second, masks[1], out) if x is not None]
    del second, masks, out
    gc.collect()
    assert not any(ref() is not None for ref in alive)


def test_heads_first_finds_only_the_plan_of_the_same_call():
    q, k, v = heads_first(tensors := step())
    assert decode_again(q, k, v, **OPTIONS) is None
    flashtrio.attention(*tensors)
    assert decode_again(q, k, v, **OPTIONS) is not None

    changes = {
        "causal": True, "scale": 0.3, "window": (3, 0), "softcap": 2.0, "mask": random(2, 1, 1, 40) > 0,
        "dropout_p": 0.1, "deterministic": True, "version": 2,
    }  # fmt: skip
    for name, value in changes.items():
        assert decode_again(q, k, v, **OPTIONS | {name: value}) is None, name
    misaligned = k.new_empty(2 * k.numel())[1:].as_strided(k.shape, k.stride())
    for other in (tensors[1], k[:, :, :39], k.bfloat16(), misaligned, k[..., None], k.detach().requires_grad_()):
        assert decode_again(q, other, v, **OPTIONS) is None
    with torch.overrides.BaseTorchFunctionMode():
        assert decode_again(q, k, v, **OPTIONS) is None


def test_a_decoder_refuses_other_tensors_and_other_modes():
    q, k, v = heads_first(tensors := step())
    out = flashtrio.attention(*tensors)
    decode = decoder(q, k, v, **OPTIONS)
    misaligned = k.new_empty(2 * k.numel())[1:].as_strided(k.shape, k.stride())
    for other in (tensors[1], k[:, :, :39], k.bfloat16(), misaligned, k.detach().requires_grad_(), k._neg_view()):
        assert decode(q, other, v) is None
    modes = torch.overrides.BaseTorchFunctionMode(), FlopCounterMode(display=False), forward_ad.dual_level()
    for mode in (*modes, torch.autocast(DEVICE, torch.bfloat16)):
        with mode:
            assert decode(q, k, v) is None
    with mock.patch.object(torch, "are_deterministic_algorithms_enabled", return_value=True):
        assert decode(q, k, v) is None
    assert torch.equal(decode(q, k, v), out)


@pytest.mark.parametrize(("version", "copied"), [("portable", False), (None, True), (3, True)])
def test_heads_first_never_reaches_a_launch_that_reads_layouts(version, copied):
    q, k, v = step()
    options = {"version": version}
    if copied:
        k = torch.stack([k, k], -1)[..., 0]
    check_forward(version, q, k, v)
    flashtrio.attention(q, k, v, **options)
    assert decode_again(*heads_first((q, k, v)), **OPTIONS | options) is None


@pytest.mark.parametrize("padded", [False, True])
def test_later_layers_of_a_model_get_the_same_bits_without_a_call(padded):
    transformers = pytest.importorskip("transformers")
    from flashtrio.compat.transformers import _layer, register

    register()
    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=32, intermediate_size=32, num_hidden_layers=5, num_attention_heads=2,
        num_key_value_heads=1, head_dim=64, attn_implementation="trio",
    )  # fmt: skip
    model, ids = transformers.LlamaForCausalLM(config).to(DEVICE, torch.float16), torch.randint(32, (2, 5)).to(DEVICE)
    model.model.layers[2].self_attn.scaling = 3.0  # This layer must not take the decoder of the one before.
    mask = torch.ones_like(ids)
    mask[0, :2] = not padded
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}

    def generated():
        with mock.patch.object(_layer, "attention", wraps=flashtrio.attention) as calls:
            logits = model.generate(ids, attention_mask=mask, do_sample=False, pad_token_id=0, **options).logits
        return torch.stack(logits), sum(call.args[0].shape[1] == 1 for call in calls.call_args_list)

    quick, few = generated()
    with mock.patch.object(repeated, "heads_first_plan", return_value=None):
        slow, many = generated()
    assert (few, many) == (4, 10)
    assert torch.equal(quick, slow)


def test_a_relaunch_gives_the_compiled_kernel_its_own_arguments_and_stream():
    from triton.compiler import CompiledKernel

    from flashtrio.decode.relaunch import relauncher

    kernel, compiled = mock.MagicMock(), mock.MagicMock(spec=CompiledKernel)
    kernel[3, 2].return_value = compiled
    launch = relauncher(kernel, (3, 2), 1, num_warps=4)
    with mock.patch("flashtrio.decode.relaunch.current_stream", side_effect=[7, 8]):
        for argument in "abc":
            launch(argument)
    kernel[3, 2].assert_called_once_with("a", num_warps=4)
    compiled.__getitem__.assert_called_once_with((3, 2, 1))
    assert compiled[3, 2, 1].call_args_list == [mock.call("b", stream=7), mock.call("c", stream=8)]


@pytest.mark.parametrize("shape", [(0,), (2, 1, 3), (2, 3, 4, 5)])
def test_an_allocator_makes_what_new_empty_does(shape):
    want = random(1).new_empty(shape, dtype=torch.float16)
    got = allocator(want.get_device(), shape, torch.float16)()
    assert (got.shape, got.stride(), got.dtype, got.device) == (want.shape, want.stride(), want.dtype, want.device)
