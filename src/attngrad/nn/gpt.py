"""A GPT: embeddings, causal pre-norm blocks, a last norm, and a score for each token of the vocabulary."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from attngrad.arguments import flag
from attngrad.nn import ops
from attngrad.nn.basic import CrossEntropy, Dropout, Embedding, LayerNorm, project, weight_gradient
from attngrad.nn.block import Block
from attngrad.nn.checks import as_gradient, as_ids, check_count, check_heads, check_range
from attngrad.nn.layer import Grads, Layer, named
from attngrad.nn.seeds import Seed, dropout_seeds, normal
from attngrad.reference.softmax import softmax


@dataclass(frozen=True, kw_only=True)
class GPTConfig:
    vocab: int
    length: int  # the most tokens that it reads at once
    layers: int
    heads: int
    width: int
    kv_heads: int | None = None
    hidden: int | None = None  # of the feed-forward network; 4 · width by default
    activation: str = "gelu"
    dropout: float = 0.0
    bias: bool = False
    tied: bool = True  # the token embeddings also give the scores
    epsilon: float = 1e-5
    attention: str = "fused"
    recompute: bool = False

    def __post_init__(self) -> None:
        for name in "vocab", "length", "layers":
            check_count(name, getattr(self, name))
        check_heads(self.width, self.heads, self.heads if self.kv_heads is None else self.kv_heads)
        flag("tied", self.tied)


class GPT(Layer):
    """`logits = forward(tokens)` and `backward(dlogits)`, or `loss = forward(tokens, targets)` and `backward()`."""

    def __init__(self, config: GPTConfig, *, dtype: DTypeLike = np.float32, seed: Seed = None) -> None:
        rng, width = np.random.default_rng(seed), config.width
        std = math.sqrt(2 / (5 * width))  # near GPT-2's 0.02 at its width; narrower models learn faster from more
        self.config = config
        self.tokens = Embedding(config.vocab, width, std=std, dtype=dtype, seed=rng)
        self.positions = Embedding(config.length, width, std=std, dtype=dtype, seed=rng)
        self.dropout = Dropout(config.dropout)
        self.blocks = {f"blocks.{index}": _block(config, std, dtype, rng) for index in range(config.layers)}
        self.norm = LayerNorm(width, bias=config.bias, epsilon=config.epsilon, dtype=dtype)
        self.loss = CrossEntropy()
        own = {} if config.tied else {"head.W": normal(rng, (config.vocab, width), std, dtype)}
        self.head = own.get("head.W", self.tokens.params["W"])  # (vocab, width)
        super().__init__(
            own,
            tokens=self.tokens,
            positions=self.positions,
            dropout=self.dropout,
            **self.blocks,
            norm=self.norm,
            loss=self.loss,
        )

    def forward(
        self, tokens: ArrayLike, targets: ArrayLike | None = None, *, seed: int | None = None, **options: Any
    ) -> Any:
        """`targets[..., i]` is the token that should follow `tokens[..., i]`, or -100 for none.

        `seed` fixes the dropout patterns. The options, such as `key_mask` or `segments`, go to every attention.
        """
        self.release()
        features = self._features(tokens, seed, options)
        logits = project(features, self.head.T)
        result = logits if targets is None else self.loss.forward(logits, targets)
        self._keep(features=features, scored=targets is not None)
        return result

    def backward(self, dout: ArrayLike | None = None) -> tuple[None, Grads]:
        features, scored = self._recall("features", "scored")
        if scored:
            dlogits, _ = self.loss.backward(1.0 if dout is None else dout)
        elif dout is None:
            raise TypeError("backward needs dout, the gradient of the logits, as forward was given no targets")
        else:
            dlogits = as_gradient(dout, (*features.shape[:-1], self.config.vocab), features.dtype)
        dhead = weight_gradient(dlogits, features)

        grads: dict[str, Grads] = {}
        dx, grads["norm"] = self.norm.backward(project(dlogits, self.head))
        del dlogits  # the largest temporary
        for name, block in reversed(self.blocks.items()):
            dx, grads[name] = block.backward(dx)
        dx, _ = self.dropout.backward(dx)
        _, grads["positions"] = self.positions.backward(dx)
        _, grads["tokens"] = self.tokens.backward(dx)
        if self.config.tied:  # one table was used twice, so two gradients add up
            grads["tokens"]["W"] = ops.add(grads["tokens"]["W"], dhead)
        else:
            grads["head"] = {"W": dhead}
        return None, named(grads)

    def generate(
        self, prompt: ArrayLike, count: int, *, temperature: float = 1.0, top_k: int | None = None, seed: Seed = None
    ) -> Iterator[int]:
        """The next `count` tokens, each drawn given the last `length` before it. Temperature 0 takes the likeliest."""
        tokens, rng = as_ids("prompt", prompt, self.config.vocab), np.random.default_rng(seed)
        if tokens.ndim != 1 or not tokens.size:
            raise ValueError(f"prompt has shape {tokens.shape}; expected one sequence of at least one token")
        check_count("count", count, lowest=0)
        check_range("temperature", temperature)
        if top_k is not None:
            check_count("top_k", top_k)

        def draw(tokens: NDArray) -> Iterator[int]:
            for _ in range(count):
                tokens = tokens[-self.config.length :]
                with self.evaluating():
                    self.release()
                    logits = project(self._features(tokens, 0, {})[-1], self.head.T).astype(np.float64)
                token = _choose(logits, temperature, top_k, rng)
                tokens = np.append(tokens, token)
                yield token

        return draw(tokens)  # not a generator itself, so that bad arguments are refused at the call

    def _features(self, tokens: ArrayLike, seed: int | None, options: dict[str, Any]) -> NDArray:
        shape = np.shape(tokens)
        if not shape or shape[-1] > self.config.length:
            raise ValueError(f"tokens has shape {shape}; expected (..., L) with L at most {self.config.length}")
        first_seed, *seeds = dropout_seeds(seed, 1 + len(self.blocks))
        positions = np.broadcast_to(np.arange(shape[-1]), shape)
        x = ops.add(self.tokens.forward(tokens), self.positions.forward(positions))
        x = self.dropout.forward(x, seed=first_seed)
        for block, block_seed in zip(self.blocks.values(), seeds, strict=True):
            x = block.forward(x, seed=block_seed, **options)
        return self.norm.forward(x)


def _choose(logits: NDArray, temperature: float, top_k: int | None, rng: np.random.Generator) -> int:
    likeliest = np.argsort(-logits, kind="stable")[:top_k]
    if not temperature:
        return int(likeliest[0])
    return int(rng.choice(likeliest, p=softmax(logits[likeliest] / max(temperature, 1e-30))))


def _block(config: GPTConfig, std: float, dtype: DTypeLike, rng: np.random.Generator) -> Block:
    shared = "kv_heads", "hidden", "activation", "dropout", "bias", "epsilon", "attention", "recompute"
    settings = {name: getattr(config, name) for name in shared}
    block = Block(config.width, config.heads, causal=True, std=std, dtype=dtype, seed=rng, **settings)
    for name in "attention.Wo", "feed_forward.down.W":  # 2 · layers branches add to one stream, so each starts small
        block.params[name] = block.params[name] / math.sqrt(2 * config.layers)
    return block
