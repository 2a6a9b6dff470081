"""The layers that are one step of arithmetic each. A gradient is named d plus its value's name."""

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from attngrad.arguments import flag
from attngrad.nn import ops
from attngrad.nn.checks import as_floats, as_gradient, as_ids, check_count, check_dtype, check_range
from attngrad.nn.layer import Grads, Layer
from attngrad.nn.seeds import INITIAL_STD, Seed, dropout_seeds, normal

IGNORED = -100  # the target that marks padding, as in PyTorch


def by_token(x: NDArray) -> NDArray:
    """(..., width) as a matrix."""
    return x.reshape(-1, x.shape[-1])


def project(x: NDArray, W: NDArray, b: NDArray | None = None) -> NDArray:
    """x @ W + b."""
    return ops.matmul(by_token(x), W, b).reshape(*x.shape[:-1], W.shape[1])


def weight_gradient(x: NDArray, dy: NDArray) -> NDArray:
    """dW = xᵀ dy for y = x W: every token used the same W, so all of them add to it."""
    return ops.matmul(by_token(x).T, by_token(dy))


class Linear(Layer):
    """x @ W + b, with W of shape (inputs, outputs)."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        *,
        bias: bool = False,
        std: float = INITIAL_STD,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
    ) -> None:
        check_count("inputs", inputs)
        check_count("outputs", outputs)
        W = normal(seed, (inputs, outputs), std, check_dtype(dtype))
        super().__init__({"W": W, "b": np.zeros(outputs, dtype)} if flag("bias", bias) else {"W": W})

    def forward(self, x: ArrayLike) -> NDArray:
        W = self.params["W"]
        x = as_floats("x", x, W.dtype, len(W))
        self._keep(input=x)
        return project(x, W, self.params.get("b"))

    def backward(self, dout: ArrayLike) -> tuple[NDArray, Grads]:
        (x,), W = self._recall("input"), self.params["W"]
        dout = as_gradient(dout, (*x.shape[:-1], W.shape[1]), W.dtype)
        grads = {"W": weight_gradient(x, dout)}
        if "b" in self.params:
            grads["b"] = ops.column_sums(dout)
        return project(dout, W.T), grads


class LayerNorm(Layer):
    """(x - mean) / sqrt(variance + epsilon) · gain + b, along the last axis."""

    def __init__(self, width: int, *, bias: bool = False, epsilon: float = 1e-5, dtype: DTypeLike = np.float32) -> None:
        check_count("width", width)
        check_range("epsilon", epsilon)
        gain = np.ones(width, check_dtype(dtype))
        super().__init__({"gain": gain, "b": np.zeros(width, dtype)} if flag("bias", bias) else {"gain": gain})
        self.epsilon = float(epsilon)

    def forward(self, x: ArrayLike) -> NDArray:
        gain = self.params["gain"]
        x = as_floats("x", x, gain.dtype, len(gain))
        self._keep(input=x)  # the mean and variance cost less to find again than x does to read
        return ops.layer_norm(x, gain, self.params.get("b"), self.epsilon)

    def backward(self, dout: ArrayLike, *, plus: ArrayLike | None = None) -> tuple[NDArray, Grads]:
        """`plus` is a gradient that reached x by another path. It joins dx in the same pass over memory."""
        (x,) = self._recall("input")
        dout = as_gradient(dout, x.shape, x.dtype)
        plus = None if plus is None else as_gradient(plus, x.shape, x.dtype)
        dx, dgain = ops.layer_norm_backward(dout, x, self.params["gain"], self.epsilon, plus)
        grads = {"gain": dgain}
        if "b" in self.params:
            grads["b"] = ops.column_sums(dout)
        return dx, grads


class Activation(Layer):
    """ReLU, or GELU in the tanh form that GPT-2 uses."""

    def __init__(self, kind: str = "gelu") -> None:
        if kind not in ("gelu", "relu"):
            raise ValueError(f"activation is {kind!r}; expected 'gelu' or 'relu'")
        super().__init__()
        self.kind = kind

    def forward(self, x: ArrayLike) -> NDArray:
        x = as_floats("x", x)
        self._keep(input=x)
        return ops.activate(x, self.kind)

    def backward(self, dout: ArrayLike) -> tuple[NDArray, Grads]:
        (x,) = self._recall("input")
        return ops.activate_backward(as_gradient(dout, x.shape, x.dtype), x, self.kind), {}


class Dropout(Layer):
    """Zeroes a share of the entries and scales up the rest. It keeps no mask: the seed makes the pattern again."""

    def __init__(self, rate: float) -> None:
        check_range("dropout", rate, below=1)
        super().__init__()
        self.rate = float(rate)

    def forward(self, x: ArrayLike, *, seed: int | None = None) -> NDArray:
        x = as_floats("x", x)
        seed = dropout_seeds(seed, 1)[0] if self.rate and self.training else None
        self._keep(shape=x.shape, dtype=x.dtype, seed=seed)
        return x if seed is None else ops.dropout(x, self.rate, seed)

    def backward(self, dout: ArrayLike) -> tuple[NDArray, Grads]:
        shape, dtype, seed = self._recall("shape", "dtype", "seed")
        dout = as_gradient(dout, shape, dtype)
        dx = dout if seed is None else ops.dropout(dout, self.rate, seed)
        return dx, {}


class Embedding(Layer):
    """Row `id` of W for each integer id. Integers have no gradient, so dx is None."""

    def __init__(
        self, count: int, width: int, *, std: float = INITIAL_STD, dtype: DTypeLike = np.float32, seed: Seed = None
    ) -> None:
        check_count("count", count)
        check_count("width", width)
        super().__init__({"W": normal(seed, (count, width), std, check_dtype(dtype))})

    def forward(self, ids: ArrayLike) -> NDArray:
        W = self.params["W"]
        ids = as_ids("ids", ids, len(W))
        self._keep(ids=ids)
        return W.take(ids, axis=0)

    def backward(self, dout: ArrayLike) -> tuple[None, Grads]:
        (ids,), W = self._recall("ids"), self.params["W"]
        dout = as_gradient(dout, (*ids.shape, W.shape[1]), W.dtype)
        return None, {"W": ops.sum_by_id(dout, ids, len(W))}  # a row that was read twice gets both gradients


class CrossEntropy(Layer):
    """The mean of -log softmax(logits)[target], in nats, over the targets that are not -100."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, logits: ArrayLike, targets: ArrayLike) -> float:
        logits = as_floats("logits", logits)
        targets = as_ids("targets", targets, logits.shape[-1], also=IGNORED)
        if targets.shape != logits.shape[:-1]:
            raise ValueError(f"targets has shape {targets.shape}; expected {logits.shape[:-1]}, one a row of logits")
        counted = np.count_nonzero(targets != IGNORED)
        if not counted:
            raise ValueError(f"there is no target to score (shape {targets.shape}; {IGNORED} marks padding)")
        self._keep(logits=logits, targets=targets, counted=counted)
        return float(ops.cross_entropy(logits, targets).sum(dtype=np.float64) / counted)

    def backward(self, dout: ArrayLike = 1.0) -> tuple[NDArray, Grads]:
        logits, targets, counted = self._recall("logits", "targets", "counted")
        if np.ndim(dout):
            raise ValueError(f"dout has shape {np.shape(dout)}; expected one number, as the loss is one")
        return ops.cross_entropy_backward(np.asarray(dout).item() / counted, logits, targets), {}
