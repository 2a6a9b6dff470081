"""Pretrained models under attngrad and under transformers' own attention, timed in turn. Downloads three models.

python benchmarks/transformers_speed.py [minilm] [distilgpt2] [generate] [losses]
"""

import pydoc_data.topics
import sys

import torch
import transformers

import attngrad.transformers
from attngrad.bench import cpu_name, interleaved

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECONDS = 10


def load(kind, name, implementation):
    return kind.from_pretrained(name, attn_implementation=implementation, dtype=torch.float32)


def prose(name, rows, length):
    """Token ids of Python's own manual."""
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[: 8 * rows * length]
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    return ids[0, : rows * length].view(rows, length)


def saved_bytes(model, loss):
    """What autograd keeps for the backward pass, other than the parameters."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        loss(model)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in storages.items() if address not in parameters)


def training_step(model, loss, rate=1e-5):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=rate, fused=True)

    def step():
        value = loss(model)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        return value.item()

    return step


def report(title, jobs):
    timings = interleaved(jobs, SECONDS)
    medians = ", ".join(f"{name} {timings.median(name) * 1e3:,.0f} ms" for name in jobs)
    print(f"{title}: {medians}; {timings.ratio('sdpa', 'attngrad'):.2f}× as fast")


def compare_training(title, kind, name, loss):
    models = {implementation: load(kind, name, implementation) for implementation in ("sdpa", "attngrad")}
    report(title, {implementation: training_step(model, loss) for implementation, model in models.items()})
    theirs, ours = (saved_bytes(model, loss) for model in models.values())
    print(f"  saved for backward: sdpa {theirs / 1e6:,.0f} MB, attngrad {ours / 1e6:,.0f} MB; 1/{theirs / ours:.2f}")


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    real = torch.arange(512) < torch.linspace(512, 288, 8)[:, None]
    ids = prose(name, 8, 512) * real

    def loss(model):  # mean pooling, and each text against the others in the batch
        pooled = (model(ids, real.long()).last_hidden_state * real[..., None]).sum(1)
        pooled = torch.nn.functional.normalize(pooled)
        return torch.nn.functional.cross_entropy(20 * pooled[:4] @ pooled[4:].T, torch.arange(4))

    compare_training("MiniLM, a step on 8 × 512 tokens with padding", transformers.AutoModel, name, loss)


def distilgpt2():
    name, kind = "distilbert/distilgpt2", transformers.AutoModelForCausalLM
    ids = prose(name, 1, 1024)
    compare_training("distilgpt2, a step on 1,024 tokens", kind, name, lambda model: model(ids, labels=ids).loss)


def generate():
    models = {name: load(transformers.AutoModelForCausalLM, SMOLLM, name) for name in ("sdpa", "attngrad")}
    for rows, length in (1, 16), (1, 512), (4, 128):
        real = torch.arange(length) >= 20 * torch.arange(rows)[:, None]
        settings = {"inputs": prose(SMOLLM, rows, length), "attention_mask": real.long(), "do_sample": False}
        settings |= {"min_new_tokens": 16, "max_new_tokens": 16}
        jobs = {name: lambda model=model, given=settings: model.generate(**given) for name, model in models.items()}
        report(f"SmolLM2, 16 new tokens after {rows} × {length}", jobs)
        print("  the same tokens:", torch.equal(*(job() for job in jobs.values())))


def losses():
    curves = {}
    for name in "eager", "attngrad":
        batches = iter(prose(SMOLLM, 20, 128).split(1))

        def loss(model, batches=batches):
            ids = next(batches)
            return model(ids, labels=ids).loss

        step = training_step(load(transformers.AutoModelForCausalLM, SMOLLM, name), loss, rate=1e-4)
        curves[name] = torch.tensor([step() for _ in range(20)])
        print(f"SmolLM2 under {name}:", " ".join(f"{value:.4f}" for value in curves[name]))
    print(f"  largest difference: {(curves['eager'] - curves['attngrad']).abs().max():.1e}")


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    attngrad.transformers.register()
    print(f"{cpu_name()}, {torch.get_num_threads()} threads, float32, transformers {transformers.__version__}")
    parts = {part.__name__: part for part in (minilm, distilgpt2, generate, losses)}
    for chosen in sys.argv[1:] or parts:
        parts[chosen]()
