"""The loss and gradients of a real GPT-2 beside transformers'. Usage: python benchmarks/gpt2_gradients.py [NAME]"""

import sys
from pathlib import Path

import numpy as np
import transformers
from huggingface_hub import hf_hub_download

from attngrad import nn
from attngrad.nn.gpt2 import from_gpt2_names

LIMIT = 1e-4


def main(name="distilbert/distilgpt2"):
    theirs = transformers.GPT2LMHeadModel.from_pretrained(name).eval()
    text = Path(__file__).parents[1].joinpath("LICENSE").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :200].reshape(2, 100)
    loss = theirs(ids, labels=ids).loss
    loss.backward()
    expected = from_gpt2_names({key: parameter.grad.numpy() for key, parameter in theirs.named_parameters()})

    model, tokens = nn.load_gpt2(hf_hub_download(name, "model.safetensors")), ids.numpy()
    loss_error = abs(model.forward(tokens[:, :-1], tokens[:, 1:]) - loss.item())
    _, grads = model.backward()
    absolute = {key: np.abs(grads[key] - value).max() for key, value in expected.items()}
    # A key's bias moves all of a row's scores alike, so its gradient is 0 and has no relative error.
    relative = {
        key: np.linalg.norm(grads[key] - value) / np.linalg.norm(value)
        for key, value in expected.items()
        if not key.endswith("bk")
    }
    print(f"{name}: loss {loss.item():.6f}, off by {loss_error:.1e}; {len(grads)} gradients")
    for kind, errors in ("absolute error of an entry", absolute), ("relative error of a gradient", relative):
        worst = max(errors, key=errors.get)
        print(f"largest {kind}: {errors[worst]:.1e}, in {worst}")
    return int(not np.max([loss_error, *absolute.values(), *relative.values()]) <= LIMIT)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
