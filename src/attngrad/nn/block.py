"""The feed-forward network, and the pre-norm block that joins it to attention."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from attngrad.arguments import flag
from attngrad.nn import ops
from attngrad.nn.attention import MultiHeadAttention
from attngrad.nn.basic import Activation, Dropout, LayerNorm, Linear
from attngrad.nn.checks import as_floats, as_gradient, check_count
from attngrad.nn.layer import Grads, Layer, named
from attngrad.nn.seeds import INITIAL_STD, Seed, dropout_seeds


class FeedForward(Layer):
    """Widens each token to `hidden` (4 · width by default), applies "gelu" or "relu", and narrows it again."""

    def __init__(
        self,
        width: int,
        hidden: int | None = None,
        *,
        activation: str = "gelu",
        bias: bool = False,
        std: float = INITIAL_STD,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        check_count("width", width)
        hidden = 4 * width if hidden is None else hidden
        check_count("hidden", hidden)
        rng = np.random.default_rng(seed)
        self.up = Linear(width, hidden, bias=bias, std=std, dtype=dtype, seed=rng)
        self.activation = Activation(activation)
        self.down = Linear(hidden, width, bias=bias, std=std, dtype=dtype, seed=rng)
        super().__init__(up=self.up, activation=self.activation, down=self.down)

    def forward(self, x: ArrayLike) -> NDArray:
        out = self.down.forward(self.activation.forward(self.up.forward(x)))
        self._keep()  # nothing, but a backward with no forward is then refused in this layer's name
        return out

    def backward(self, dout: ArrayLike) -> tuple[NDArray, Grads]:
        self._recall()
        dactivated, down = self.down.backward(dout)
        dhidden, _ = self.activation.backward(dactivated)
        dx, up = self.up.backward(dhidden)
        return dx, named({"up": up, "down": down})


class Block(Layer):
    """x + attention(norm(x)), then x + feed_forward(norm(x)), with dropout on the weights and on both branches.

    With `recompute` the block keeps only its input, and `backward` runs the forward pass again with the same seed.
    Other keywords go to `MultiHeadAttention`.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        hidden: int | None = None,
        activation: str = "gelu",
        dropout: float = 0.0,
        bias: bool = False,
        epsilon: float = 1e-5,
        recompute: bool = False,
        std: float = INITIAL_STD,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
        **options: Any,
    ) -> None:
        shared: dict[str, Any] = {"bias": bias, "std": std, "dtype": dtype, "seed": np.random.default_rng(seed)}
        self.norm1, self.norm2 = (LayerNorm(width, bias=bias, epsilon=epsilon, dtype=dtype) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.attention = MultiHeadAttention(width, heads, dropout=dropout, **shared, **options)
        self.feed_forward = FeedForward(width, hidden, activation=activation, **shared)
        self.recompute = flag("recompute", recompute)
        super().__init__(
            norm1=self.norm1,
            attention=self.attention,
            dropout1=self.dropout1,
            norm2=self.norm2,
            feed_forward=self.feed_forward,
            dropout2=self.dropout2,
        )

    def forward(self, x: ArrayLike, *, seed: int | None = None, **options: Any) -> NDArray:
        """`seed` fixes the dropout patterns, and the options are those of `attngrad.attention`."""
        x, seeds = as_floats("x", x, self.attention.dtype, self.attention.width), dropout_seeds(seed, 3)
        self._cache = None  # so that a pass which fails half way leaves nothing to undo
        out = self._forward(x, seeds, options)
        if self.recompute:
            self.release()
        self._keep(input=x, seeds=seeds, options=options)
        return out

    def backward(self, dout: ArrayLike) -> tuple[NDArray, Grads]:
        x, seeds, options = self._recall("input", "seeds", "options")
        dout = as_gradient(dout, x.shape, x.dtype)
        if not self.recompute:
            return self._backward(dout)
        with self._mode(training=True):
            self._forward(x, seeds, options)
        results = self._backward(dout)
        for child in self.children.values():
            child.release()
        return results

    def _forward(self, x: NDArray, seeds: list[int], options: dict[str, Any]) -> NDArray:
        attended = self.attention.forward(self.norm1.forward(x), seed=seeds[0], **options)  # 1
        middle = ops.add(x, self.dropout1.forward(attended, seed=seeds[1]))  # 2
        fed = self.feed_forward.forward(self.norm2.forward(middle))  # 3
        return ops.add(middle, self.dropout2.forward(fed, seed=seeds[2]))  # 4

    def _backward(self, dout: NDArray) -> tuple[NDArray, Grads]:
        dfed, _ = self.dropout2.backward(dout)  # undoes 4
        dnormed, feed_forward = self.feed_forward.backward(dfed)  # undoes 3
        dmiddle, norm2 = self.norm2.backward(dnormed, plus=dout)  # the gradient that skipped the branch joins in

        dattended, _ = self.dropout1.backward(dmiddle)  # undoes 2
        dnormed, attention = self.attention.backward(dattended)  # undoes 1
        dx, norm1 = self.norm1.backward(dnormed, plus=dmiddle)
        return dx, named({"norm1": norm1, "attention": attention, "norm2": norm2, "feed_forward": feed_forward})
