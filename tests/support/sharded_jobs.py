"""What each rank runs for test_dtensor.py. Every rank draws the same whole tensors, and takes its part."""

import functools

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import flashtrio
from flashtrio.compat import scaled_dot_product_attention


@functools.cache
def mesh_of(dims):
    return init_device_mesh("cpu", (dist.get_world_size(),) if dims == 1 else (2, dist.get_world_size() // 2))


def placed(x, axes):
    placements = [Replicate() if axis is None else Shard(axis) for axis in axes]
    return distribute_tensor(x.detach(), mesh_of(len(axes)), placements, src_data_rank=None).requires_grad_()


def axes_of(x):
    return tuple(each.dim if each.is_shard() else None for each in x.placements)


def whole_tensors(batch=4, heads=8, kv_heads=4):
    torch.manual_seed(0)
    sizes = (heads, kv_heads, kv_heads)
    return [torch.randn(batch, 20, size, 4, dtype=torch.float64, requires_grad=True) for size in sizes]


def results(attend, tensors):
    out, lse = attend(*tensors)
    return out, lse, *torch.autograd.grad(out.square().sum() + lse.sum(), tensors)


def assert_same(got, expected):
    torch.testing.assert_close([x.full_tensor() for x in got], list(expected))


def plain(axes, compiled=False, **sizes):
    """Returns the axes along which the output is sharded, and the number of collectives in the forward."""
    tensors = whole_tensors(**sizes)
    shards = [placed(x, axes) for x in tensors]
    attend = functools.partial(flashtrio.attention, causal=True, return_lse=True)
    with CommDebugMode() as traffic:
        out, _ = attend(*shards)
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    assert_same(results(run, shards), results(attend, tensors))
    return axes_of(out), traffic.get_total_counts()


def with_options(axes, bias_shape):
    tensors = whole_tensors()
    tensors += [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in (bias_shape, (8,))]
    options = {"mask": torch.rand(4, 1, 1, 20) > 0.2, "alibi_slopes": torch.rand(8)}
    options["block_mask"] = flashtrio.BlockMask(torch.rand(4, 8, 2, 2) > 0.3, 16)

    def attend(q, k, v, bias, sinks):
        return flashtrio.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)

    shards = [placed(x, axes if x.ndim == 4 and index < 3 else [None] * len(axes)) for index, x in enumerate(tensors)]
    assert_same(results(attend, shards), results(attend, tensors))
    return True


def packed():
    tensors = [x[0].detach().requires_grad_() for x in whole_tensors()]
    cu_seqlens = torch.tensor([0, 7, 20], dtype=torch.int32)

    def attend(q, k, v):
        return flashtrio.attention_varlen(q, k, v, cu_seqlens, cu_seqlens, 13, 13, return_lse=True)

    assert_same(results(attend, [placed(x, [1]) for x in tensors]), results(attend, tensors))
    return True


def as_sdpa(axes):
    tensors = [x.transpose(1, 2).contiguous() for x in whole_tensors(kv_heads=8)]
    shards = [placed(x, axes) for x in tensors]
    with CommDebugMode() as traffic:
        out = scaled_dot_product_attention(*shards, is_causal=True)
    assert_same([out], [torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True)])
    return axes_of(out), traffic.get_total_counts()


def dropped(same_seeds):
    """This rank's output, for inputs that are the same in every head."""
    q = whole_tensors(1, 1, 1)[0].expand(-1, -1, 2, -1)
    shard = placed(q, [None, 2])
    torch.manual_seed(0 if same_seeds else dist.get_rank())
    return flashtrio.attention(shard, shard, shard, dropout_p=0.5).to_local().detach()


def mixed():
    q, k, v = whole_tensors()
    return flashtrio.attention(placed(q, [0]), k, v)
