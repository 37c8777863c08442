"""This experiment times both passes of v3 and its rivals on the attention calls of well-known models, in bfloat16."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..harness.baselines import HOPPER_RIVALS, IMPLEMENTATIONS, efficient
from ..harness.benchmark import BACKWARD, FORWARD, prepare, random_inputs, run_benchmark
from ..harness.store import Experiment, Row
from .off_grid import left_out


class Shape(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = False


SHAPES = {
    "Swin-T, one stage": Shape(2048, 49, 49, 6, 6, 32),
    "ViT-B": Shape(256, 197, 197, 12, 12, 64),
    "CLIP ViT-L": Shape(128, 257, 257, 16, 16, 64),
    "Whisper's encoder": Shape(16, 1500, 1500, 20, 20, 64),
    "SDXL, cross-attention": Shape(8, 4096, 77, 10, 10, 64),
    "video diffusion, cross-attention": Shape(1, 32768, 512, 12, 12, 128),
    "Perceiver's encoder": Shape(2, 256, 50176, 4, 4, 64),
    "GPT-2": Shape(32, 1024, 1024, 12, 12, 64, causal=True),
    "Llama 3 8B": Shape(2, 8192, 8192, 32, 8, 128, causal=True),
    "head dim 512": Shape(1, 16384, 16384, 4, 4, 512),
    "head dim 512, causal, grouped": Shape(1, 4096, 4096, 16, 2, 512, causal=True),
}


def inputs(shape: Shape) -> list[Tensor]:
    q, _, _, dout = random_inputs(shape.batch, shape.queries, shape.heads, shape.head_dim, torch.bfloat16)
    k, v, _, _ = random_inputs(shape.batch, shape.keys, shape.kv_heads, shape.head_dim, torch.bfloat16)
    return [q, k, v, dout]


def measure(model: str) -> list[Row]:
    shape = SHAPES[model]
    names = [name for name in ("v3", *HOPPER_RIVALS) if name not in left_out(shape.head_dim, deterministic=False)]
    impls = {name: IMPLEMENTATIONS[name] for name in names}
    if shape.head_dim > 256:  # Of SDPA's fused kernels, only the memory-efficient one takes these.
        impls = {"v3": impls["v3"], "efficient": efficient}
    tensors = inputs(shape)
    rows = [row for each in (FORWARD, BACKWARD) for row in run_benchmark(impls, each, tensors, causal=shape.causal)]
    return [shape._asdict() | row for row in rows]


def _run_once(name: str, shape: Shape) -> None:
    for direction in (FORWARD, BACKWARD):
        prepare(IMPLEMENTATIONS[name], direction, inputs(shape), causal=shape.causal)()


WARM_UPS = [
    partial(_run_once, name, shape)
    for name in ("fa4", "v3")
    for shape in SHAPES.values()
    if name == "v3" or shape.head_dim <= 256
]
EXPERIMENT = Experiment("model_shapes", [{"model": model} for model in SHAPES], measure, ("v3",), "hopper", WARM_UPS)
