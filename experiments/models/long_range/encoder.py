"""The classifier and its training step are eager PyTorch. Token 0 is padding, which no query sees."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from ...harness.baselines import Attend
from .tasks import HEAD_DIM, HEADS, HIDDEN, LAYERS, Task

WIDTH = HEADS * HEAD_DIM
DTYPE = torch.bfloat16  # Matmuls and attention use this dtype. The weights and the residual stream are float32.


class Layer(nn.Module):
    def __init__(self, attend: Attend, dropout: float) -> None:
        super().__init__()
        self.attend = attend
        self.drop = nn.Dropout(dropout)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, HIDDEN), nn.GELU(), self.drop, nn.Linear(HIDDEN, WIDTH)
        )

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, HEAD_DIM)).unbind(2)
        # Autocast would widen standard attention's softmax to float32.
        with torch.autocast(x.device.type, enabled=False):
            out = self.attend(q, k, v, mask=mask, dropout_p=self.drop.p if self.training else 0.0)
        x = x + self.drop(self.project(out.flatten(2)))
        return x + self.drop(self.mlp(x))


class Classifier(nn.Module):
    """The classifier maps tokens, (documents, batch, seqlen), to logits, (batch, classes)."""

    def __init__(self, task: Task, attend: Attend, dropout: float, readout: Literal["mean", "first"]) -> None:
        super().__init__()
        self.readout = readout
        self.drop = nn.Dropout(dropout)
        self.words = nn.Embedding.from_pretrained(0.02 * torch.randn(task.vocabulary, WIDTH), freeze=False)
        self.places = nn.Parameter(0.02 * torch.randn(task.seqlen, WIDTH))
        self.layers = nn.ModuleList(Layer(attend, dropout) for _ in range(LAYERS))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Sequential(nn.Linear(task.documents * WIDTH, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, task.classes))

    def encode(self, tokens: Tensor) -> Tensor:
        real = tokens != 0
        x = self.drop(self.words(tokens) + self.places[: tokens.shape[1]])
        for layer in self.layers:
            x = layer(x, real[:, None, None])
        return self.norm(x[:, 0]) if self.readout == "first" else (self.norm(x) * real[..., None]).mean(1)

    def forward(self, documents: Tensor) -> Tensor:
        # Autocast's cache cannot be used inside a CUDA graph.
        with torch.autocast(documents.device.type, DTYPE, cache_enabled=False):
            return self.head(torch.cat([self.encode(tokens) for tokens in documents], -1)).float()


def adamw(model: Classifier, rate: float) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)


def train_step(model: Classifier, optimizer: torch.optim.Optimizer, documents: Tensor, labels: Tensor) -> Tensor:
    loss = cross_entropy(model(documents), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()
