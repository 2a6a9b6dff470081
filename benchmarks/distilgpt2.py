"""A pretrained GPT-2 with and without `patch()`: its gradients, the bytes that it saves, and the time of a step.

python benchmarks/distilgpt2.py [TEXT_FILE]
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import attngrad.torch
from attngrad.bench import cpu_name, interleaved

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", nargs="?", type=Path, default=Path(__file__).parents[1] / "docs" / "interface.md")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--length", type=int, default=1000)
parser.add_argument("--no-timing", action="store_true")
arguments = parser.parse_args()

model = AutoModelForCausalLM.from_pretrained(arguments.model, attn_implementation="sdpa")
text = arguments.text.read_text(encoding="utf-8-sig")
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(text, return_tensors="pt", truncation=True, max_length=arguments.length).input_ids


def loss(patched):
    (attngrad.torch.patch if patched else attngrad.torch.unpatch)()
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def gradients(patched):
    return torch.autograd.grad(loss(patched), list(model.parameters()))


def saved_bytes(patched):
    """Distinct storages that autograd keeps, other than the parameters."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        loss(patched)
    for parameter in model.parameters():
        storages.pop(parameter.untyped_storage().data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


print(f"{arguments.model}, {tokens.shape[1]:,} tokens, on {cpu_name()}")
model.eval()
pairs = list(zip(gradients(patched=True), gradients(patched=False), strict=True))
relative = max((ours - theirs).norm() / theirs.norm() for ours, theirs in pairs)
largest = max((ours - theirs).abs().max() for ours, theirs in pairs)
print(f"dropout off: worst parameter's gradient differs by {relative:.1e} of its norm; worst entry by {largest:.1e}")

model.train()
ours, theirs = saved_bytes(patched=True), saved_bytes(patched=False)
print(f"dropout on: saves {ours / 1e6:,.0f} MB for backward, PyTorch {theirs / 1e6:,.0f} MB ({theirs / ours:.2f}×)")
if not arguments.no_timing:
    timings = interleaved({"ours": lambda: gradients(patched=True), "theirs": lambda: gradients(patched=False)})
    print(
        f"dropout on: forward and backward take {timings.median('ours'):.2f} s, "
        f"PyTorch {timings.median('theirs'):.2f} s ({timings.ratio('theirs', 'ours'):.2f}×)"
    )
