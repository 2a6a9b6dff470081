"""One attention call to time."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    length: int
    head_size: int
    keys: int | None = None  # if not `length`; the queries are then the last positions
    key_heads: int | None = None
    dtype: str = "float32"
    causal: bool = False
    window: int | None = None  # how many keys a query sees before its own position
    documents: int | None = None  # the mean length of packed documents
    dropout: float = 0.0
    softcap: float | None = None
    bias: bool = False  # a learned (heads, Lq, Lk) table
    sinks: bool = False
    forward_only: bool = False
    sliced_peer: bool = False  # PyTorch gets one call for each document or window, not one call with a mask

    def __post_init__(self) -> None:
        for name in "batch", "heads", "length", "head_size", "keys", "key_heads", "documents":
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"{name} is {size}; expected 1 or more")
        if self.documents and self.key_count != self.length:
            raise ValueError("packed documents need as many keys as queries")
        if self.causal and self.key_count < self.length:
            raise ValueError("a causal case needs at least as many keys as queries")

    def __str__(self) -> str:
        details = [
            f"{self.batch}×{self.heads}×{self.length}×{self.head_size}",
            self.keys and f"{self.keys} keys",
            self.key_heads and f"{self.key_heads} key heads",
            self.dtype != "float32" and self.dtype,
            self.causal and "causal",
            self.window is not None and f"window {self.window}",
            self.documents and f"documents of {self.documents}",
            self.dropout and f"dropout {self.dropout:g}",
            self.softcap and f"soft cap {self.softcap:g}",
            self.bias and "bias",
            self.sinks and "sinks",
            self.forward_only and "forward",
            self.sliced_peer and "(peer sliced by hand)",
        ]
        return " ".join(detail for detail in details if detail)

    @property
    def key_count(self) -> int:
        return self.keys or self.length

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.length * self.key_count

    @property
    def needs_mask(self) -> bool:
        """Whether a peer's `is_causal` flag falls short of saying which keys are visible."""
        return self.window is not None or bool(self.documents) or (self.causal and self.key_count != self.length)

    @property
    def operations(self) -> int:
        """Two matrix products forward and five backward, on the visible scores only."""
        first, end = self.visible_range()
        return (4 if self.forward_only else 14) * self.batch * self.heads * int((end - first).sum()) * self.head_size

    def document_ids(self) -> NDArray:
        """Lengths vary from half of the mean to one and a half."""
        mean = self.documents or 1
        lengths = np.random.default_rng(0).integers((mean + 1) // 2, mean + mean // 2 + 1, 2 * self.length // mean + 1)
        return np.searchsorted(np.cumsum(lengths), np.arange(self.length), side="right")

    def visible_range(self) -> tuple[NDArray, NDArray]:
        """Each query's first visible key, and the key after its last."""
        position = np.arange(self.length) + self.key_count - self.length
        first = np.zeros_like(position) if self.window is None else np.maximum(position - self.window, 0)
        end = position + 1 if self.causal else np.full_like(position, self.key_count)
        if self.documents:
            ids = self.document_ids()
            first, end = np.maximum(first, ids.searchsorted(ids)), np.minimum(end, ids.searchsorted(ids, "right"))
        return first, end

    def visible(self, queries: slice = slice(None), keys: slice = slice(None)) -> NDArray:
        first, end = self.visible_range()
        key = np.arange(self.key_count)[keys]
        return (first[queries, None] <= key) & (key < end[queries, None])

    def draw(self) -> tuple[dict[str, Any], NDArray]:
        """The inputs that get a gradient, by name, and dout."""
        rng = np.random.default_rng(0)
        rows = (self.batch, self.heads, self.length, self.head_size)
        keys = (self.batch, self.key_heads or self.heads, self.key_count, self.head_size)
        shapes: dict[str, tuple[int, ...]] = {"q": rows, "k": keys, "v": keys, "dout": rows}
        if self.bias:
            shapes["bias"] = (1, self.heads, self.length, self.key_count)
        if self.sinks:
            shapes["sinks"] = (self.heads,)
        arrays = {name: rng.standard_normal(shape, np.float32).astype(self.dtype) for name, shape in shapes.items()}
        return arrays, arrays.pop("dout")

    def options(self) -> dict[str, Any]:
        """The other arguments of `attngrad.attention`."""
        options = {
            "causal": self.causal or None,
            "window": None if self.window is None else (self.window, None),
            "q_offset": self.key_count - self.length or None,
            "segments": self.document_ids() if self.documents else None,
            "dropout": self.dropout or None,
            "softcap": self.softcap,
        }
        return {name: value for name, value in options.items() if value is not None}
