"""Fine-tune a pretrained GPT-2 on a text file. One line, `attngrad.torch.patch()`, puts it on attngrad's kernel.

pip install ".[transformers]"
python examples/finetune_distilgpt2.py input.txt
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attngrad.torch

parser = argparse.ArgumentParser(description="Fine-tune a pretrained GPT-2 on a text file.")
parser.add_argument("text", type=Path, help="a UTF-8 text file")
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the Hugging Face hub, or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--length", type=int, default=1000, help="tokens a step")
parser.add_argument("--output", type=Path, help="a folder to save the tuned model in")
parser.add_argument("--no-patch", action="store_true", help="keep PyTorch's attention, to compare")
arguments = parser.parse_args()
try:
    text = arguments.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {arguments.text} as UTF-8 text: {error}")

if not arguments.no_patch:
    attngrad.torch.patch()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="sdpa").train()
tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids
length = min(arguments.length, tokens.shape[1])
if not 2 <= length <= model.config.max_position_embeddings:
    parser.error(f"a step would have {length} tokens; the model takes 2 to {model.config.max_position_embeddings}")
if arguments.output:
    arguments.output.mkdir(parents=True, exist_ok=True)  # fails now, and not after the training

torch.manual_seed(0)
optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
for step, start in enumerate(torch.randint(tokens.shape[1] - length + 1, (arguments.steps,)), 1):
    began, batch = time.perf_counter(), tokens[:, start : start + length]
    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step:3}  loss {loss.item():.3f}  {length / (time.perf_counter() - began):,.0f} tokens/s", flush=True)

if arguments.output:
    model.save_pretrained(arguments.output)
    tokenizer.save_pretrained(arguments.output)
