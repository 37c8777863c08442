"""Fine-tune a transformers model on packed documents.

    python examples/finetune.py
    python examples/finetune.py --model openai-community/gpt2 --text documents.txt --save tuned

The documents of a batch lie end to end in one row, with no padding, and each attends only to itself. Without --model
it trains a tiny random Llama on bytes, which needs no download.
"""

import argparse
import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, DataCollatorWithFlattening, LlamaConfig

from flashtrio.compat.transformers import register

DOCUMENTS = [
    "Attention is exact.",
    "Tiles stay on the chip.",
    "The scores are never stored.",
    "Each row keeps a maximum and a sum.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="the name or folder of a pretrained model")
    parser.add_argument("--text", type=Path, help="a file with one document on each line")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4, help="the number of documents in a step")
    parser.add_argument("--max-length", type=int, default=1024, help="longer documents are cut to this many tokens")
    parser.add_argument("--lr", type=float, help="3e-3 for the tiny model and 2e-5 for a pretrained one, unless given")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model")
    arguments = parser.parse_args()
    lines = arguments.text.read_text("utf-8").splitlines() if arguments.text else DOCUMENTS
    texts = [line for line in lines if line.strip()]
    if not 1 <= arguments.batch <= len(texts):
        parser.error(f"--batch must be between 1 and the number of documents, {len(texts)}")

    register()
    torch.manual_seed(0)
    random.seed(0)
    if arguments.model:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="trio", dtype=torch.float32)
    else:
        tokenizer = ByT5Tokenizer()
        config = LlamaConfig(
            vocab_size=len(tokenizer), hidden_size=128, intermediate_size=256, num_hidden_layers=2,
            num_attention_heads=2, num_key_value_heads=1, bos_token_id=None, eos_token_id=tokenizer.eos_token_id,
        )  # fmt: skip
        model = AutoModelForCausalLM.from_config(config, attn_implementation="trio")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr or (2e-5 if arguments.model else 3e-3))

    documents = [tokenizer(text, truncation=True, max_length=arguments.max_length) for text in texts]
    pack = DataCollatorWithFlattening(return_flash_attn_kwargs=True)  # It says where each document starts.
    for step in range(arguments.steps):
        batch = pack(random.sample(documents, arguments.batch))
        batch = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 or step == arguments.steps - 1:
            print(f"step {step}: loss {loss.item():.4f}")

    if arguments.save:
        model.save_pretrained(arguments.save)
        tokenizer.save_pretrained(arguments.save)


if __name__ == "__main__":
    main()
