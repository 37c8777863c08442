"""`register(fp8=...)`: which of a model's calls run in 8 bits, and what they give."""

import pytest
import torch
from support.backends import DEVICE
from support.fp8 import on_hopper, relative_error
from support.tiny_models import MARKS

from flashtrio.api import fp8_ops
from flashtrio.compat.transformers import register

pytestmark = MARKS


def test_a_wrong_mode_or_version_is_refused():
    with pytest.raises(ValueError, match="fp8 must be True, False or 'int8'"):
        register("trio_8", fp8="int4")
    with pytest.raises(ValueError, match="fp8 needs version=3 or None, got 2"):
        register("trio_8", version=2, fp8=True)


@on_hopper[0]
def test_prompts_run_in_8_bits_and_decoding_steps_do_not(hopper, monkeypatch):
    from transformers import AutoModelForCausalLM, LlamaConfig

    seen, attend = [], fp8_ops.attend
    monkeypatch.setattr(fp8_ops, "attend", lambda q, *rest: seen.append(rest[2]) or attend(q, *rest))
    register("trio_8", fp8="int8")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=50, **sizes), dtype=torch.float16).to(DEVICE)
    tokens = torch.randint(50, (2, 40), device=DEVICE)
    left_padded = (torch.arange(40) >= torch.tensor([[0], [9]])).to(DEVICE)

    @torch.no_grad()
    def logits(name):
        model.set_attn_implementation(name)
        prompt = model(tokens)
        step = model(tokens[:, :1], past_key_values=prompt.past_key_values)
        return prompt.logits, step.logits, model(tokens, attention_mask=left_padded).logits[left_padded]

    for got, expected in zip(logits("trio_8"), logits("eager"), strict=True):
        assert relative_error(got, expected.cpu().double()) < 0.03
    assert seen == [True, True]
