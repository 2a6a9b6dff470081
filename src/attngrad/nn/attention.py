"""Multi-head self-attention: the projections around the heads."""

from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from attngrad.arguments import Options, flag
from attngrad.nn import ops
from attngrad.nn.basic import by_token
from attngrad.nn.checks import as_floats, as_gradient, check_dtype, check_heads, check_range
from attngrad.nn.heads import KINDS
from attngrad.nn.layer import Grads, Layer
from attngrad.nn.seeds import INITIAL_STD, Seed, dropout_seeds, normal
from attngrad.reference.multihead import merge_heads, split_heads


class MultiHeadAttention(Layer):
    """Projects x (..., L, width) to queries, keys and values, lets each head attend, and mixes the heads by Wo.

    Args:
        kv_heads: how many key and value heads the query heads share; `heads` by default.
        bias: add the terms bq, bk, bv and bo to the projections.
        attention: "fused" keeps two statistics for each query, and "plain" the whole table of weights.
        seed: for the initial weights.
        options: those of `attngrad.attention`, for every call. `forward` takes them too, for one call.
    """

    def __init__(
        self,
        width: int,
        heads: int,
        *,
        kv_heads: int | None = None,
        bias: bool = False,
        attention: str = "fused",
        std: float = INITIAL_STD,
        dtype: DTypeLike = np.float32,
        seed: Seed = None,
        **options: Any,
    ) -> None:
        kv_heads = heads if kv_heads is None else kv_heads
        check_heads(width, heads, kv_heads)
        if attention not in KINDS:
            raise ValueError(f"attention is {attention!r}; expected 'fused' or 'plain'")
        _check_names(options)
        check_range("dropout", options.get("dropout", 0), below=1)
        self.dtype, rng = check_dtype(dtype), np.random.default_rng(seed)
        kv_width = width // heads * kv_heads
        columns = {"q": width, "k": kv_width, "v": kv_width, "o": width}
        params = {f"W{part}": normal(rng, (width, count), std, dtype) for part, count in columns.items()}
        if flag("bias", bias):
            params |= {f"b{part}": np.zeros(count, dtype) for part, count in columns.items()}
        self.core = KINDS[attention]()
        super().__init__(params, heads=self.core)
        self.width, self.heads, self.options = width, heads, options

    def forward(self, x: ArrayLike, **options: Unpack[Options]) -> NDArray:
        x = as_floats("x", x, self.dtype, self.width)
        if x.ndim < 2:
            raise ValueError(f"x has shape {x.shape}; expected (..., L, {self.width})")
        params, tokens = self.params, by_token(x)
        factors = [(tokens, params[f"W{part}"]) for part in "qkv"]
        bias_terms = [params.get(f"b{part}") for part in "qkv"]
        q, k, v = (self._split(y, x) for y in ops.matmuls(factors, bias_terms))  # 1. project and split
        merged = _merge(self.core.forward(q, k, v, self._options(options)))  # 2. attend, and 3. merge
        self._keep(input=x, merged=merged.reshape(x.shape))
        return ops.matmul(merged, params["Wo"], params.get("bo")).reshape(x.shape)  # 4. mix the heads

    def backward(self, dout: ArrayLike) -> tuple[NDArray, Grads]:
        """If the options `bias` or `sinks` were given, their gradients join the parameters' under those names."""
        x, merged = self._recall("input", "merged")
        params, dout = self.params, by_token(as_gradient(dout, x.shape, self.dtype))
        dmerged = ops.matmul(dout, params["Wo"].T)  # undoes 4
        dheads = self.core.backward(self._split(dmerged, x))  # undoes 3 and 2
        dq, dk, dv = _merge(dheads.q), _merge(dheads.k), _merge(dheads.v)  # undoes 1
        # x was used three times, so three gradients add up.
        dx = ops.sum_of_matmuls([(dq, params["Wq"].T), (dk, params["Wk"].T), (dv, params["Wv"].T)])

        x_T, merged_T = by_token(x).T, by_token(merged).T
        dWq, dWk, dWv, dWo = ops.matmuls([(x_T, dq), (x_T, dk), (x_T, dv), (merged_T, dout)])
        grads = {"Wq": dWq, "Wk": dWk, "Wv": dWv, "Wo": dWo}
        if "bq" in params:
            grads |= {f"b{part}": ops.column_sums(dy) for part, dy in zip("qkvo", (dq, dk, dv, dout), strict=True)}
        grads |= {name: it for name, it in (("bias", dheads.bias), ("sinks", dheads.sinks)) if it is not None}
        return dx.reshape(x.shape), grads

    def _split(self, tokens: NDArray, x: NDArray) -> NDArray:
        """(tokens, heads · D) to (..., heads, L, D), with x's batch axes."""
        columns = tokens.shape[1]
        return split_heads(tokens.reshape(*x.shape[:-1], columns), columns * self.heads // self.width)

    def _options(self, for_this_call: Options) -> Any:
        _check_names(for_this_call)
        options = {**self.options, **for_this_call}
        if not self.training:
            options["dropout"] = 0.0
        elif options.get("dropout") and options.get("seed") is None:
            options["seed"] = dropout_seeds(None, 1)[0]
        return options


def _check_names(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - Options.__annotations__:
        raise TypeError(f"MultiHeadAttention has no option {min(unknown)!r}")


def _merge(heads: NDArray) -> NDArray:
    """(..., heads, L, D) to a dense (tokens, heads · D). The fused kernel's results are laid out so already."""
    return np.ascontiguousarray(by_token(merge_heads(heads)))
