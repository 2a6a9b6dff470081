"""One attention call in the form that every back end takes, and what the back ends give back."""

from typing import Any, NamedTuple, TypeAlias

Array: TypeAlias = Any  # of NumPy, PyTorch or JAX; one problem holds one kind


class Settings(NamedTuple):
    """The options that are plain numbers."""

    scale: float
    left: int | None = None  # a query sees this many keys before its position; None is no bound
    right: int | None = None  # and this many after it; causal attention has 0
    q_offset: int = 0
    softcap: float | None = None
    dropout: float = 0.0
    # Where q and k begin in the whole sequence when they are shards of it. Only the dropout pattern reads these.
    query_start: int = 0
    key_start: int = 0


class Problem(NamedTuple):
    """A checked call. Every array has all of the batch axes; `|1` marks an axis that may have size 1 and broadcast."""

    settings: Settings
    q: Array  # (*batch, Hq, Lq, Dk)
    k: Array  # (*batch, Hkv, Lk, Dk)
    v: Array  # (*batch, Hkv, Lk, Dv)
    bias: Array | None = None  # (*batch|1, Hq|1, Lq|1, Lk|1)
    sinks: Array | None = None  # (*batch|1, Hq)
    alibi: Array | None = None  # (*batch|1, Hq)
    mask: Array | None = None  # (*batch|1, Hq|1, Lq|1, Lk|1)
    key_mask: Array | None = None  # (*batch|1, Lk)
    query_ids: Array | None = None  # (*batch|1, Lq)
    key_ids: Array | None = None  # (*batch|1, Lk)
    offsets: Array | None = None  # (*batch|1, Lq|1): query i stands at i + settings.q_offset + offsets[..., i]
    # 64-bit integers, present exactly when dropout is on. Usually one number. Under vmap its shape is the mapped
    # batch axes, which lead; entries are numbered along the other batch axes only.
    seed: Array | None = None


class Forward(NamedTuple):
    """The results of a forward pass. The wide dtype is float64 for float64 inputs and float32 for all others."""

    out: Array  # (*batch, Hq, Lq, Dv)
    wide_out: Array | None  # out before rounding; present when out is half precision and a backward pass may follow
    # (*batch, Hq, Lq, 2), wide: each row's largest score, never under the lowest finite number, and its sum of
    # exp(score - largest), sink included. They stay apart because a large maximum would swallow log(sum).
    statistics: Array
    lse: Array | None  # (*batch, Hq, Lq), wide; present on request


class Gradients(NamedTuple):
    """The gradient of each differentiable input, in its shape and dtype; None for an input that is absent."""

    q: Array
    k: Array
    v: Array
    bias: Array | None = None
    sinks: Array | None = None


class Tangents(NamedTuple):
    """A direction in which the inputs move, each part in its input's shape and any float dtype. None is no movement."""

    q: Array | None = None
    k: Array | None = None
    v: Array | None = None
    bias: Array | None = None
    sinks: Array | None = None
    # The backward pass has two more inputs, so only the curvature pass reads these.
    dout: Array | None = None
    dlse: Array | None = None
