"""The sizes of a GPT, checked."""

from dataclasses import KW_ONLY, dataclass

from attngrad.memory.plan import LIMITS, whole_number

_REQUIRED_LIMITS = {"layers": 10**5, "heads": 10**5, "width": 10**7, "vocab": 10**8}
_OPTIONAL_LIMITS = {"kv_heads": 10**5, "hidden": 10**8, "positions": LIMITS["length"]}
MATRICES = "Wq", "Wk", "Wv", "Wo", "W1", "W2"


@dataclass(frozen=True)
class GPTSizes:
    layers: int
    heads: int
    width: int
    vocab: int = 50257
    _: KW_ONLY
    kv_heads: int | None = None
    hidden: int | None = None  # of the feed-forward network; 4 · width by default
    positions: int | None = None  # rows of the position table; the plan's length by default
    bias: bool = False
    tied: bool = True
    dropout: bool = False
    textbook: bool = False

    def __post_init__(self) -> None:
        for name, limit in (_REQUIRED_LIMITS | _OPTIONAL_LIMITS).items():
            if name in _REQUIRED_LIMITS or getattr(self, name) is not None:
                object.__setattr__(self, name, whole_number(name, getattr(self, name), limit))
        if self.width % self.heads:
            raise ValueError(f"width is {self.width}, which {self.heads} heads do not divide")
        if self.heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads is {self.kv_heads}, which does not divide {self.heads} heads")

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def hidden_width(self) -> int:
        return self.hidden or 4 * self.width

    @property
    def matrices(self) -> dict[str, tuple[int, int]]:
        """A block's weight matrices, as (inputs, outputs)."""
        width, shared, hidden = self.width, self.key_heads * self.head_size, self.hidden_width
        shapes = (width, width), (width, shared), (width, shared), (width, width), (width, hidden), (hidden, width)
        return dict(zip(MATRICES, shapes, strict=True))
