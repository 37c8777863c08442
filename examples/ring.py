"""Train one causal attention layer on a sequence that is sharded over the ranks.

    torchrun --standalone --nproc-per-node 2 examples/ring.py

With a GPU for each rank it runs in bfloat16 over NCCL, and otherwise on the CPU over gloo. The losses do not depend on
the number of ranks, apart from rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flashtrio import ring_attention, ring_shard, ring_unshard

VOCABULARY, HEADS, HEAD_DIM = 64, 2, 64


class Model(nn.Module):
    def __init__(self, seqlen: int) -> None:
        super().__init__()
        width = HEADS * HEAD_DIM
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(seqlen, width)
        self.qkv, self.head = nn.Linear(width, 3 * width), nn.Linear(width, VOCABULARY)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions(positions)
        q, k, v = self.qkv(x).unflatten(2, (3, HEADS, HEAD_DIM)).unbind(2)
        return self.head(x + ring_attention(q, k, v, causal=True, layout="zigzag").flatten(2))


def train(seqlen: int, steps: int, device: torch.device) -> None:
    torch.manual_seed(0)  # every rank starts with the same weights and the same text
    model, text = Model(seqlen).to(device), torch.randint(VOCABULARY, (1, seqlen + 1)).to(device)
    # Shift the labels first: a token's successor may lie on another rank.
    tokens, labels = ring_shard(text[:, :-1]), ring_shard(text[:, 1:])
    positions = ring_shard(torch.arange(seqlen, device=device), dim=0)

    for step in range(steps):
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens, positions)
        losses = nn.functional.cross_entropy(logits.float().mT, labels, reduction="none")
        weights = list(model.parameters())
        gradients = torch.autograd.grad(losses.sum() / seqlen, weights)
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients, strict=True):
                dist.all_reduce(total := gradient.contiguous())  # each rank has the share of its own tokens
                weight.sub_(total)
            in_order = ring_unshard(losses)
        if dist.get_rank() == 0:
            print(f"step {step}: loss {in_order.mean():.6f}, on the last token {in_order[0, -1]:.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seqlen", type=int, default=1024, help="a multiple of the number of ranks")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--cpu", action="store_true", help="even if there are GPUs")
    parser.add_argument("--init-method", default="env://", help="where the ranks meet, such as file:///shared/ring")
    arguments = parser.parse_args()

    device, backend = torch.device("cpu"), "gloo"
    if not arguments.cpu and torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device, backend = torch.device("cuda", int(os.environ["LOCAL_RANK"])), "nccl"
        torch.cuda.set_device(device)
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(backend, arguments.init_method, rank=rank, world_size=size)
    train(arguments.seqlen, arguments.steps, device)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
