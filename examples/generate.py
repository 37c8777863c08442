"""Continue a batch of prompts with a transformers model and its KV cache.

    python examples/generate.py
    python examples/generate.py --model openai-community/gpt2 "The capital of France is" "One, two,"

Without --model it runs a tiny random Llama on bytes, which needs no download and writes nonsense. The folder that
`finetune.py --save` writes is a model too.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, LlamaConfig

from flashtrio.compat.transformers import register


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prompts", nargs="*", default=["Tiles", "The scores"])
    parser.add_argument("--model", help="the name or folder of a pretrained model")
    parser.add_argument("--tokens", type=int, default=32, help="the most new tokens for each prompt")
    arguments = parser.parse_args()
    if not all(arguments.prompts):
        parser.error("a prompt cannot be empty")

    register()
    torch.manual_seed(0)
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    if arguments.model:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="trio", dtype=dtype)
    else:
        tokenizer = ByT5Tokenizer()
        config = LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=128, intermediate_size=256, num_hidden_layers=2,
            num_attention_heads=2, num_key_value_heads=1, bos_token_id=None, eos_token_id=tokenizer.eos_token_id,
        )  # fmt: skip
        model = AutoModelForCausalLM.from_config(config, attn_implementation="trio", dtype=dtype)
    model.to(device).eval()

    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    closes_text = isinstance(tokenizer, ByT5Tokenizer)  # Its special token would end the prompt.
    batch = tokenizer(
        arguments.prompts, padding=True, padding_side="left", add_special_tokens=not closes_text, return_tensors="pt"
    )
    tokens = model.generate(
        **batch.to(device), max_new_tokens=arguments.tokens, do_sample=False, pad_token_id=tokenizer.pad_token_id
    )
    for text in tokenizer.batch_decode(tokens, skip_special_tokens=True):
        print(ascii(text) if arguments.model is None else text)


if __name__ == "__main__":
    main()
