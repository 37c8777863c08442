"""A workload is a transformers model with random weights, a random batch for it, and its loss."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from ..harness import benchmark

IMPORTS = ("transformers.models.gpt2.modeling_gpt2", "transformers.models.bert.modeling_bert")


class Size(NamedTuple):
    layers: int
    hidden: int
    heads: int
    vocabulary: int = 50304  # This is GPT-2's, padded to a multiple of 64 to speed up the matmul.


class Workload(ABC):
    """Matmuls run in bfloat16, through autocast if the weights are float32."""

    model: Any
    tokens: Tensor  # (batch, seqlen)
    stack: tuple[torch.nn.Module, str]  # These are the module that holds the layers and the name of that attribute.

    @abstractmethod
    def predict(self, batch: int) -> tuple[Tensor, Tensor]:
        """Return the logits and their targets, for the first `batch` sequences."""

    @abstractmethod
    def attention_gradients(self) -> list[Tensor]:
        """Return the gradients of the first layer's projections for Q, K, V and the output."""

    def backward(self, batch: int) -> Tensor:
        """Return the loss, and add its gradients to the model's."""
        with torch.autocast(benchmark.DEVICE, torch.bfloat16, enabled=self.model.dtype == torch.float32):
            logits, targets = self.predict(batch)
        # The models' own loss first copies the logits to float32, which more than doubles the bytes that it moves.
        loss = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none").float().mean()
        del logits
        loss.backward()
        return loss.detach()

    @contextlib.contextmanager
    def cut_to(self, count: int) -> Iterator[None]:
        layers = getattr(*self.stack)
        setattr(*self.stack, layers[:count])
        try:
            yield
        finally:
            setattr(*self.stack, layers)


class Gpt(Workload):
    def __init__(
        self, size: Size, batch: int, seqlen: int, weights: torch.dtype, attention_dropout: float, other_dropout: float
    ) -> None:
        from transformers import AutoModelForCausalLM, GPT2Config

        config = GPT2Config(
            n_layer=size.layers, n_embd=size.hidden, n_head=size.heads, vocab_size=size.vocabulary, n_positions=seqlen,
            attn_pdrop=attention_dropout, resid_pdrop=other_dropout, embd_pdrop=other_dropout,
            activation_function="gelu_pytorch_tanh", use_cache=False, bos_token_id=0, eos_token_id=0,
        )  # fmt: skip
        with torch.device(benchmark.DEVICE):
            self.model = AutoModelForCausalLM.from_config(config, dtype=weights)
            text = torch.randint(size.vocabulary, (batch, seqlen + 1))
        self.tokens = text[:, :-1].contiguous()
        self.targets = text[:, 1:].contiguous()
        self.stack = self.model.transformer, "h"

    def predict(self, batch: int) -> tuple[Tensor, Tensor]:
        return self.model(self.tokens[:batch]).logits, self.targets[:batch]

    def attention_gradients(self) -> list[Tensor]:
        layer = self.model.transformer.h[0].attn
        return [*layer.c_attn.weight.grad.chunk(3, dim=1), layer.c_proj.weight.grad]


class Bert(Workload):
    """BERT trains as a masked language model.

    Real lengths run from half of `seqlen` to all of it, and the rest is padding.
    """

    MASKED_SHARE = 0.15

    def __init__(self, size: Size, batch: int, seqlen: int, dropout: float) -> None:
        from transformers import AutoModelForMaskedLM, BertConfig

        config = BertConfig(
            num_hidden_layers=size.layers, hidden_size=size.hidden, num_attention_heads=size.heads,
            intermediate_size=4 * size.hidden, vocab_size=size.vocabulary, max_position_embeddings=seqlen,
            attention_probs_dropout_prob=dropout, hidden_dropout_prob=dropout,
        )  # fmt: skip
        lengths = torch.linspace(seqlen // 2, seqlen, batch, device=benchmark.DEVICE)
        with torch.device(benchmark.DEVICE):
            self.model = AutoModelForMaskedLM.from_config(config, dtype=torch.bfloat16)
            self.tokens = torch.randint(1, size.vocabulary, (batch, seqlen))
            self.real = torch.arange(seqlen) < lengths[:, None]
        self.masked = self.real.float().multinomial(int(self.MASKED_SHARE * seqlen))
        self.targets = self.tokens.gather(1, self.masked)
        self.tokens.scatter_(1, self.masked, size.vocabulary - 1)
        self.stack = self.model.bert.encoder, "layer"

    def predict(self, batch: int) -> tuple[Tensor, Tensor]:
        """Only the masked positions reach the output layer."""
        hidden = self.model.bert(self.tokens[:batch], self.real[:batch]).last_hidden_state
        return self.model.cls(hidden.take_along_dim(self.masked[:batch, :, None], 1)), self.targets[:batch]

    def attention_gradients(self) -> list[Tensor]:
        layer = self.model.bert.encoder.layer[0].attention
        return [part.weight.grad for part in (layer.self.query, layer.self.key, layer.self.value, layer.output.dense)]
