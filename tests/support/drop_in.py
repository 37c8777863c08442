"""The peers' signatures, written out, and calls that follow them and not our functions' own."""

import ast
import contextlib
from unittest import mock

import pytest
import torch

from flashtrio.api import dispatch

from .backends import DEVICE, GPU, kernels_need_gpu
from .plans import without_plans

TAIL_2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
TAIL_3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0, "
    "return_attn_probs=False"
)
BOUNDS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn.flash_attn_func": f"q, k, v, {TAIL_2}",
    "flash_attn.flash_attn_qkvpacked_func": f"qkv, {TAIL_2}",
    "flash_attn.flash_attn_kvpacked_func": f"q, kv, {TAIL_2}",
    "flash_attn.flash_attn_varlen_func": f"q, k, v, {BOUNDS}, {TAIL_2}, block_table=None",
    "flash_attn.flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TAIL_2}",
    "flash_attn.flash_attn_varlen_kvpacked_func": f"q, kv, {BOUNDS}, {TAIL_2}",
    "flash_attn.flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
        "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
        "return_softmax_lse=False"
    ),
    "flash_attn.unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "flash_attn.pad_input": "hidden_states, indices, batch, seqlen",
    "flash_attn.index_first_axis": "input, indices",
    "flash_attn.index_first_axis_residual": "input, indices",
    "flash_attn.index_put_first_axis": "values, indices, first_axis_dim",
    "flash_attn.unpad_input_for_concatenated_sequences": "hidden_states, attention_mask_in_length",
    "flash_attn_3.flash_attn_qkvpacked_func": (
        "qkv, softmax_scale=None, causal=False, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
        "attention_chunk=0, softcap=0.0, deterministic=False, num_heads_q=None, sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_3.flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
    "flash_attn_3.get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, cache_seqlens, "
        "qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, cu_seqlens_k_new=None, cache_leftpad=None, "
        "page_size=None, max_seqlen_k_new=0, causal=False, window_size=(-1, -1), attention_chunk=0, has_softcap=False, "
        "num_splits=0, pack_gqa=None, sm_margin=0"
    ),
    "flash_attn_3.flash_attn_func": f"q, k, v, {TAIL_3}",
    "flash_attn_3.flash_attn_varlen_func": f"q, k, v, {BOUNDS}, seqused_q=None, seqused_k=None, {TAIL_3}",
    "flash_attn_3.flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, "
        "cache_batch_idx=None, cache_leftpad=None, page_table=None, cu_seqlens_q=None, cu_seqlens_k_new=None, "
        "max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, v_descale=None, softmax_scale=None, "
        "causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, rotary_interleaved=True, "
        "scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, return_softmax_lse=False"
    ),
    "_sdpa.scaled_dot_product_attention": (
        "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False"
    ),
}


def written_signature(function):
    return SIGNATURES[f"{function.__module__.split('.')[2]}.{function.__name__}"]


def by_keyword(function, **named):
    return function(**named)


def by_position(function, **named):
    """Every argument, with the written default of those that are not named."""
    written = ast.parse(f"def f({written_signature(function)}): ...").body[0].args
    names = [argument.arg for argument in written.args]
    values = dict(zip(names[::-1], map(ast.literal_eval, written.defaults[::-1]), strict=False)) | named
    assert set(values) == set(names)
    return function(*(values[name] for name in names))


both_ways = pytest.mark.parametrize("call", [by_position, by_keyword], ids=["position", "keyword"])


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def compiled(function, **how):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, **how)


@contextlib.contextmanager
def unchecked():
    """As on a GPU, where no values are read on the host."""
    with contextlib.ExitStack() as stack:
        if not GPU:
            from torch._dynamo import trace_rules

            trace_rules.get_torch_obj_rule_map()  # Dynamo builds this once, and must find the real function.
            stack.enter_context(mock.patch("torch.compiler.is_compiling", return_value=True))
            stack.enter_context(mock.patch("flashtrio.api.cache_plan.check_values"))
        yield


@contextlib.contextmanager
def running_on(version):
    """The drop-in functions take no version, so this makes the choice for them."""
    kernels_need_gpu(version)
    choose = dispatch.choose

    def chosen(problem, _):
        """v1 reads no KV cache, so there `portable` appends to it."""
        appends_only = dispatch.KV_CACHE in problem.features and version == 1
        return choose(problem, "portable" if appends_only else version)

    with without_plans(), mock.patch.multiple(dispatch, choose=chosen, cached_choice=chosen):
        yield


def chunk_mask(seqlen_q, seqlen_k, chunk):
    """FA3's attention_chunk, by its definition."""
    places, keys = torch.arange(seqlen_k - seqlen_q, seqlen_k, device=DEVICE), torch.arange(seqlen_k, device=DEVICE)
    return places[:, None] // chunk == keys // chunk if chunk else None


def scores_of_qv(qv, v, scale):
    """FA3's qv, as a bias."""
    return torch.einsum("bihd,bjhd->bhij", qv * scale, v.repeat_interleave(qv.shape[2] // v.shape[2], 2))


def assert_same(got, want):
    """For two runs of one call. dQ is summed in any order, so it may be a rounding apart."""
    assert got.keys() == want.keys()
    for name in got:
        step = torch.finfo(want[name].dtype).eps if name == "dq" else 0
        torch.testing.assert_close(got[name], want[name], rtol=step, atol=step / 64, msg=lambda s, n=name: f"{n}: {s}")
