"""Each tensor that a GPT keeps for its backward pass, with the rule that needs it."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from attngrad.memory.gpt_sizes import MATRICES, GPTSizes
from attngrad.memory.plan import PRECISIONS, Plan


class Kept(NamedTuple):
    name: str
    kind: str
    shape: tuple[int, ...]
    rule: str
    split_by: Literal["tensor", "sequence"] | None  # the parallelism that divides it among devices
    dtype: str | None = None  # by default, that of the activations


def adapted(plan: Plan) -> list[str]:
    """The matrices that train, directly or through an adapter."""
    for target in plan.lora_targets:
        if target not in MATRICES:
            raise ValueError(f"the LoRA target {target!r} names no matrix; this model has {', '.join(MATRICES)}")
    return [name for name in MATRICES if name in plan.lora_targets or not plan.lora_targets]


def embedding(gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    if not gpt.textbook:
        yield Kept("tokens", "embedding", (plan.batch, plan.length), "dE[token] += dX", None, "int64")
        yield Kept("positions", "embedding", (plan.batch, plan.length), "dP[position] += dX", None, "int64")
    yield from _dropout("embedding", gpt, plan)


def block(gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    stream, hidden = (plan.batch, plan.length, gpt.width), (plan.batch, plan.length, gpt.hidden_width)
    trained = set(adapted(plan))
    yield from _norm("first norm", gpt, plan)
    if trained & {"Wq", "Wk", "Wv"}:
        yield Kept("first norm's output", "attention", stream, "dWq = Xᵀ dQ, and so for K and V", "sequence")
    yield from _attention(gpt, plan)
    yield from _dropout("attention output", gpt, plan)
    yield from _norm("second norm", gpt, plan)
    if "W1" in trained:
        yield Kept("second norm's output", "feed-forward", stream, "dW1 = Xᵀ dZ", "sequence")
    yield Kept("hidden layer before the activation", "feed-forward", hidden, "dZ = dH ⊙ gelu′(Z)", "tensor")
    if "W2" in trained:
        yield Kept("hidden layer after the activation", "feed-forward", hidden, "dW2 = Hᵀ dY", "tensor")
    yield from _dropout("feed-forward output", gpt, plan)
    if plan.precision == "autocast":
        for name, matrix in gpt.matrices.items():
            yield Kept(f"{name}, rounded", "rounded weights", matrix, "dX = dY Wᵀ", "tensor")
    if plan.lora_rank:
        for name in adapted(plan):
            shape = (plan.batch, plan.length, plan.lora_rank)
            yield Kept(f"X A of {name}", "adapters", shape, "dB = (X A)ᵀ dY", None, "float32")


def recomputed_block(gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    shape = (plan.batch, plan.length, gpt.width)
    yield Kept("input", "layer inputs", shape, "the forward pass, run again", "sequence", _stream_dtype(plan))


def output(gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    tokens = (plan.batch, plan.length)
    yield from _norm("last norm", gpt, plan)
    yield Kept("last norm's output", "loss", (*tokens, gpt.width), "dE = dlogitsᵀ X", "sequence")
    if plan.precision == "autocast":
        yield Kept("E, rounded", "rounded weights", (gpt.vocab, gpt.width), "dX = dlogits E", "tensor")
    rule = "dlogits = softmax(logits) − onehot(target)"
    if not plan.loss_chunk:
        yield Kept("logits", "loss", (*tokens, gpt.vocab), rule, "tensor")
    if not gpt.textbook:
        yield Kept("targets", "loss", tokens, rule, None, "int64")


def _attention(gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    rows = (plan.batch, gpt.heads, plan.length)
    heads, table = (*rows, gpt.head_size), (*rows, plan.length)
    shared = (plan.batch, gpt.key_heads, *heads[2:])
    yield Kept("Q", "attention", heads, "dK = dSᵀ Q", "tensor")
    yield Kept("K", "attention", shared, "dQ = dS K", "tensor")
    yield Kept("V", "attention", shared, "dA = dO Vᵀ", "tensor")
    yield Kept("merged heads", "attention", (plan.batch, plan.length, gpt.width), "dWo = Oᵀ dY", "tensor")
    if plan.attention == "plain":
        yield Kept("A", "attention weights", table, "dS = A ⊙ (dA − dA·A)", "tensor")
        if gpt.dropout and gpt.textbook:
            yield Kept("dropout mask of A", "attention weights", table, "dA = dA′ ⊙ mask", "tensor", "bool")
            yield Kept("A after dropout", "attention weights", table, "dV = A′ᵀ dO", "tensor")
    elif not gpt.textbook:
        ours = plan.attention == "fused"  # PyTorch's kernel keeps one log-sum-exp a row, and only the rounded output
        if ours and PRECISIONS[plan.precision].activations != "float32":
            yield Kept("O before rounding", "attention", heads, "the row term dO·O", "tensor", "float32")
        yield Kept("row statistics", "attention", (*rows, 1 + ours), "A = exp(S − max) / sum", "tensor", "float32")


def _norm(name: str, gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    tokens, rule = (plan.batch, plan.length), "dX = (g − mean(g) − X̂ mean(g ⊙ X̂)) / σ"
    yield Kept(f"{name}'s input", "norm", (*tokens, gpt.width), rule, "sequence", _stream_dtype(plan))


def _dropout(name: str, gpt: GPTSizes, plan: Plan) -> Iterator[Kept]:
    if gpt.dropout and gpt.textbook:  # attngrad.nn draws each pattern again from its seed
        shape = (plan.batch, plan.length, gpt.width)
        yield Kept(f"dropout mask of the {name}", "dropout", shape, "dX = dY ⊙ mask", "sequence", "bool")


def _stream_dtype(plan: Plan) -> str:
    """Autocast leaves the residual stream in float32."""
    return PRECISIONS[plan.precision].weights
