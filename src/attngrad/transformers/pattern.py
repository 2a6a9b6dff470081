"""Reads the window and the segments out of one of transformers' mask functions, without building its table.

A mask function takes (batch, head, query, key) indices and says whether the key is visible. Here it is called once on
stand-ins for the queries and the keys, which record how it compares them. torch.compile can follow that.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class Pattern(NamedTuple):
    """A query sees a key when key - query lies in [-left, right], and their ids are equal in every group."""

    left: int | None = None
    right: int | None = None
    groups: tuple[tuple[Tensor, Tensor], ...] = ()  # (query ids, key ids)


class _Inexpressible(Exception):
    """The function does something that a Pattern cannot say."""


def read_pattern(
    function: Callable[..., Any], batch: int, queries: Tensor, keys: Tensor, packed: bool = False
) -> Pattern | None:
    """The pattern of a function on the indices (B|1, Lq) and (B|1, Lk), or None if it has none.

    `packed` says that transformers restated the function on the position ids of packed documents. Those step by one
    inside a document, so that their bounds hold for the indices too.
    """
    entries = torch.arange(batch, device=keys.device)[:, None]
    with _Lookups(packed):
        try:
            seen = function(entries, 0, _Tokens(True, queries, 0), _Tokens(False, keys, 0))
        except Exception:  # also what the stand-ins lack; a fault of the function's own returns when its table is built
            seen = None
    return seen.pattern if isinstance(seen, _Seen) else None


def _tighter(first: int | None, second: int | None) -> int | None:
    return second if first is None else first if second is None else min(first, second)


class _Seen:
    """Stands for the boolean result of a mask function."""

    device = None

    def __init__(self, pattern: Pattern) -> None:
        self.pattern = pattern

    def to(self, device: Any) -> "_Seen":
        return self

    def __and__(self, other: Any) -> "_Seen":
        if not isinstance(other, _Seen):
            raise _Inexpressible
        a, b = self.pattern, other.pattern
        return _Seen(Pattern(_tighter(a.left, b.left), _tighter(a.right, b.right), a.groups + b.groups))

    def __bool__(self) -> bool:
        raise _Inexpressible


class _Tokens:
    """Stands for the queries' or the keys' indices, or for numbers that were computed from them."""

    def __init__(self, are_queries: bool, values: Tensor, shift: int | None) -> None:
        self.are_queries, self.values = are_queries, values
        self.shift = shift  # the values are the indices (or the position ids) plus this; None if they are not

    def new_ones(self, shape: Any, dtype: Any) -> _Seen:
        """How an intersection of functions begins."""
        return _Seen(Pattern())

    def new_zeros(self, shape: Any, dtype: Any) -> _Seen:
        """How a union begins."""
        raise _Inexpressible

    def __sub__(self, other: Any) -> Any:
        if isinstance(other, _Tokens):
            return _Distance(self, other)
        shift = None if self.shift is None or isinstance(other, Tensor) else self.shift - other
        return _Tokens(self.are_queries, self.values - other, shift)

    def __floordiv__(self, other: Any) -> "_Tokens":
        return _Tokens(self.are_queries, self.values // other, None)

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, _Tokens) or other.are_queries == self.are_queries:
            raise _Inexpressible
        ids = (self.values, other.values) if self.are_queries else (other.values, self.values)
        return _Seen(Pattern(groups=(ids,)))

    def __le__(self, other: Any) -> _Seen:
        return _at_most(self, other, 0)

    def __gt__(self, other: Any) -> _Seen:
        return _at_most(other, self, -1)

    def __ge__(self, other: Any) -> _Seen:
        if isinstance(other, int) and other == 0 and self.shift == 0:  # how transformers writes "always"
            return _Seen(Pattern())
        return _at_most(other, self, 0)


class _Lookups(TorchFunctionMode):
    """Lets the stand-ins index tensors, as in `table[batch, tokens]`. torch.compile follows a mode, not a method."""

    def __init__(self, packed: bool) -> None:
        super().__init__()
        self.packed = packed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len(args) == 2 and isinstance(args[1], tuple) and len(args[1]) == 2 and isinstance(args[1][1], _Tokens):
            table, (entries, tokens) = args
            if table.ndim != 2 or not isinstance(entries, Tensor):
                raise _Inexpressible
            return _Tokens(tokens.are_queries, table[entries, tokens.values], 0 if self.packed else None)
        if len(args) == 2 and isinstance(args[1], _Tokens):  # torch.compile turns `tokens - tensor` around
            if function.__name__ != "__rsub__":
                raise _Inexpressible
            return args[1].__sub__(args[0])
        return function(*args, **(kwargs or {}))


class _Distance:
    """Stands for a difference of tokens, of which only the magnitude can be bounded."""

    def __init__(self, first: _Tokens, second: _Tokens, absolute: bool = False) -> None:
        self.first, self.second, self.absolute = first, second, absolute

    def __abs__(self) -> "_Distance":
        return _Distance(self.first, self.second, absolute=True)

    def __le__(self, bound: Any) -> _Seen:
        if not self.absolute:
            raise _Inexpressible
        return _at_most(self.first, self.second, bound) & _at_most(self.second, self.first, bound)


def _at_most(first: Any, second: Any, bound: Any) -> _Seen:
    """first - second <= bound"""
    if not isinstance(first, _Tokens) or not isinstance(second, _Tokens) or first.are_queries == second.are_queries:
        raise _Inexpressible
    if first.shift is None or second.shift is None:
        raise _Inexpressible
    reach = bound - first.shift + second.shift
    if not isinstance(reach, int) or reach < 0:
        raise _Inexpressible
    return _Seen(Pattern(left=reach) if first.are_queries else Pattern(right=reach))
