"""What the ranks of the ring's tests run. Tensors come and go on the CPU."""

import contextlib
import functools
import itertools
import os
import signal
import time
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

from flashtrio import ring_attention, ring_shard, ring_unshard
from flashtrio.api import dispatch
from flashtrio.ring import link


@functools.cache
def own_group(*teams):
    """Of these groups, the one that holds this rank. With none, the world."""
    groups = [dist.new_group(team) for team in teams]
    return next((group for group, team in zip(groups, teams, strict=True) if dist.get_rank() in team), None)


@contextlib.contextmanager
def as_nccl(device):
    """Gloo carries the messages, and the ring takes the road that it would under NCCL alone, as far as gloo can."""
    construct = link.Link.__init__

    def disguised(self, group):
        construct(self, group)
        self.backends = {"cpu": "nccl"} if device == "cpu" else {"cuda": "gloo"}  # gloo gathers CUDA tensors too

    with mock.patch.object(link.Link, "__init__", disguised):
        yield


def attend(q, k, v, dout, dlse, sinks=None, teams=(), device="cpu", nccl=False, wrap=None, layout="zigzag", **options):
    """The whole sequence's output, LSE and gradients, by name, as `checks.everything` gives them."""
    from .checks import everything, fresh_memory_is_nan

    group = own_group(*teams)
    shard, unshard = (partial(function, group=group, layout=layout) for function in (ring_shard, ring_unshard))
    shards = [shard(x.to(device)) for x in (q, k, v, dout)] + [None if dlse is None else shard(dlse.to(device), dim=2)]
    trained = {} if sinks is None else {"sinks": sinks.to(device)}
    function = partial(ring_attention, group=group, layout=layout, **options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(fresh_memory_is_nan())
        if nccl:
            stack.enter_context(as_nccl(device))
        if options.get("version") == 3 and device == "cpu":
            from hopper_model import as_hopper

            stack.enter_context(as_hopper())
        got = everything(partial(wrap, function) if wrap else function, *shards, **trained)
    assert all(x.device.type == device for x in got.values())
    whole = {name: unshard(x, dim=2 if name == "lse" else 1).cpu() for name, x in got.items() if name != "dsinks"}
    if trained:
        whole["dsinks"] = got["dsinks"].cpu()
        dist.all_reduce(whole["dsinks"], group=group)
    return whole


def checkpointed(function, *tensors, **options):
    return checkpoint(function, *tensors, use_reentrant=False, **options)


def small(tokens=8, heads=2, dtype=torch.float32, grad=True):
    return torch.randn(1, tokens, heads, 8, dtype=dtype).requires_grad_(grad)


def call(odd_rank=None, **odd):
    """A call and its backward, where one rank has other arguments. `inputs` changes q, k and v alike."""
    changes = dict(odd) if odd_rank in ("all", dist.get_rank()) else {}
    x = small(**changes.pop("inputs", {}))
    ring_attention(**{"q": x, "k": x, "v": x, "layout": "zigzag"} | changes).sum().backward()
    return True


def backwards_in_two_orders():
    outs = [ring_attention(x, x, x) for x in (small(), small())]
    outs[dist.get_rank() % 2].sum().backward()


def one_backward_left_out():
    x = small()
    out = ring_attention(x, x, x)
    out.sum().backward() if dist.get_rank() else ring_attention(x, x, x)


def with_create_graph():
    x = small()
    torch.autograd.grad(ring_attention(x, x, x).sum(), x, create_graph=True)


def outside_the_group():
    x, group = small(), dist.new_group([0])
    return ring_attention(x, x, x, group=group).shape


def under_autocast():
    x, attend = small(), partial(ring_attention, causal=True, layout="zigzag")
    with torch.autocast("cpu", torch.bfloat16):
        out = attend(x, x, x)
    return out.detach(), attend(*[x.detach().bfloat16()] * 3)


def on_chunks(q, k, v, **options):
    """This rank's output, from shards that torch.chunk cut."""
    shards = (x.chunk(dist.get_world_size(), 1)[dist.get_rank()] for x in (q, k, v))
    return ring_attention(*shards, causal=True, **options)


def only_through_lse(q, k, v, dlse):
    q, k, v = (ring_shard(x).requires_grad_() for x in (q, k, v))
    ring_attention(q, k, v, causal=True, layout="zigzag", return_lse=True)[1].backward(ring_shard(dlse, dim=2))
    return [ring_unshard(x.grad) for x in (q, k, v)]


def there_and_back(x, dim, **layout):
    shard = ring_shard(x, dim=dim, **layout)
    return shard, ring_unshard(shard, dim=dim, **layout)


def unshard_by_rank():
    return ring_unshard(torch.zeros(1, 2 + dist.get_rank()))


def traced(tokens, causal):
    """For each pass its posts, kernels and waits in order, and how many scores were visible at each step."""
    events, post = [], dist.batch_isend_irecv

    class Watched:
        def __init__(self, work):
            self.work = work

        def wait(self):
            events.append(("wait", 0))
            self.work.wait()

    def posted(messages):
        events.append(("post", 0))
        return [Watched(work) for work in post(messages)]

    def kernel(run, first, *arguments):
        (rows, keys), causal = (x.shape[1] for x in arguments[first : first + 2]), arguments[-1].causal
        events.append(("kernel", int(torch.ones(rows, keys).tril(keys - rows if causal else keys).sum())))
        return run(*arguments)

    x = small(tokens)
    with mock.patch.object(dist, "batch_isend_irecv", posted), as_nccl("cpu"):  # there, those are the only waits
        with mock.patch.object(dispatch, "forward", partial(kernel, dispatch.forward, 0)):
            out = ring_attention(x, x, x, causal=causal, layout="zigzag")
        forward, events = events, []
        with mock.patch.object(dispatch, "backward", partial(kernel, dispatch.backward, 2)):
            out.sum().backward()
    return forward, events


def arrives_during_the_kernel(store):
    """Rank 0 stays in its first kernel until rank 1 has received its keys. So gloo sends them meanwhile."""
    x, flags, run, transfers = small(grad=False), dist.FileStore(store), dispatch.forward, []
    post = dist.batch_isend_irecv

    def kernel(*arguments):
        if dist.get_rank() == 0:
            flags.wait(["received"])
        elif transfers:
            for work in transfers.pop():
                work.wait()
            flags.set("received", "yes")
        return run(*arguments)

    def posted(messages):
        if dist.get_rank() == 0:
            return post(messages)
        transfers.append(post(messages))
        return []

    with mock.patch.object(dispatch, "forward", kernel), mock.patch.object(dist, "batch_isend_irecv", posted):
        return ring_attention(x, x, x).shape


def failing(victim, direction, after, how):
    """The victim fails as its kernel number `after` begins, with its transfer posted."""
    run, calls = getattr(dispatch, direction), itertools.count()

    def kernel(*arguments):
        if dist.get_rank() == victim and next(calls) == after:
            how()
        return run(*arguments)

    x = small()
    with mock.patch.object(dispatch, direction, kernel):
        out = ring_attention(x, x, x)
        if direction == "backward":
            out.sum().backward()
    return True


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


def dead_before_the_call(victim):
    return die() if dist.get_rank() == victim else call()


def dying_halfway(victim):
    """The victim dies once the first of 64 MB of keys has reached it."""
    q, kv, post = small(2), torch.ones(1, 2**20, 2, 8), dist.batch_isend_irecv

    def posted(messages):
        incoming = messages[1].tensor.view(-1)[:1].zero_()
        works = post(messages)
        while dist.get_rank() == victim:
            die() if incoming.item() else time.sleep(1e-4)
        return works

    kernel = partial(_on_few_keys, dispatch.forward)
    with mock.patch.object(dist, "batch_isend_irecv", posted), mock.patch.object(dispatch, "forward", kernel):
        return ring_attention(q, kv, kv).shape


def _on_few_keys(run, q, k, v, options):
    return run(q, k[:, :8], v[:, :8], options)
