"""Attention on NumPy arrays, where the caller runs the backward pass."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from attngrad import backends
from attngrad.arguments import NUMPY, Options, check_like, flag, prepare, type_name
from attngrad.layout import NUMPY_ALLOCATOR, empty_forward, empty_gradients
from attngrad.passes import TANGENT, Call
from attngrad.problem import Array, Forward, Gradients, Problem


@dataclass(frozen=True, eq=False, repr=False)
class Saved:
    """What the backward pass needs. It shares memory with the inputs and the output: leave those unchanged."""

    problem: Problem
    wide_out: Array
    statistics: Array
    backend: str
    plain_tables: bool  # the inputs were (L, D)
    bias_shape: tuple[int, ...]

    @property
    def arrays(self) -> dict[str, Array]:
        """The arrays that are kept, by name."""
        kept = self.problem._asdict() | {"out": self.wide_out, "statistics": self.statistics}
        return {name: array for name, array in kept.items() if name != "settings" and array is not None}

    @property
    def nbytes(self) -> int:
        """The bytes that are kept. An array passed twice, or repeated along a broadcast axis, counts once."""
        distinct = {}
        for array in self.arrays.values():
            stored = array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
            distinct[stored.ctypes.data, stored.shape, stored.strides] = stored.nbytes
        return sum(distinct.values())

    def __repr__(self) -> str:
        return f"Saved({', '.join(self.arrays)}; {self.nbytes:,} bytes)"


def attend(q: Array, k: Array, v: Array, return_lse: bool, backend: str | None, options: Options) -> Any:
    """The forward pass alone."""
    problem = prepare(NUMPY, q, k, v, **options)
    results = empty_forward(problem, for_backward=False, with_lse=flag("return_lse", return_lse))
    backends.load(backends.host_name(backend)).forward(problem, results)
    return as_returned(results, q.ndim == 2)


def attention_forward(
    q: Array, k: Array, v: Array, *, return_lse: bool = False, backend: str | None = None, **options: Unpack[Options]
) -> tuple[Any, Saved]:
    """What `attngrad.attention` returns for NumPy arrays, and what `attention_backward` needs."""
    problem = prepare(NUMPY, q, k, v, **options)
    name = backends.host_name(backend)
    results = empty_forward(problem, for_backward=True, with_lse=flag("return_lse", return_lse))
    backends.load(name).forward(problem, results)
    wide_out = results.out if results.wide_out is None else results.wide_out
    bias_shape = () if problem.bias is None else NUMPY.adopt("bias", options["bias"], q).shape
    saved = Saved(problem, wide_out, results.statistics, name, q.ndim == 2, bias_shape)
    return as_returned(results, saved.plain_tables), saved


def attention_backward(dout: Array, saved: Saved, *, dlse: Array | None = None) -> Gradients:
    """The gradients `.q`, `.k`, `.v`, `.bias` and `.sinks`, from those of the output and, if it was used, of lse."""
    if not isinstance(saved, Saved):
        raise TypeError(f"saved is a {type_name(saved)}; expected the second result of attention_forward")
    problem, plain = saved.problem, saved.plain_tables
    shape = saved.wide_out.shape[1:] if plain else saved.wide_out.shape
    check_like("dout", dout, shape, "the output")
    if dlse is not None:
        check_like("dlse", dlse, shape[:-1], "lse")
    if plain:
        dout, dlse = dout[None], None if dlse is None else dlse[None]
    grads = empty_gradients(problem, with_bias=True)
    backends.load(saved.backend).backward(problem, saved.wide_out, saved.statistics, dout, dlse, grads)
    return Gradients(
        grads.q[0] if plain else grads.q,
        grads.k[0] if plain else grads.k,
        grads.v[0] if plain else grads.v,
        None if grads.bias is None else grads.bias.reshape(saved.bias_shape),
        None if grads.sinks is None else grads.sinks.reshape(-1),
    )


def attention_jvp(
    q: Array,
    k: Array,
    v: Array,
    tq: Array | None = None,
    tk: Array | None = None,
    tv: Array | None = None,
    *,
    tbias: Array | None = None,
    tsinks: Array | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    **options: Unpack[Options],
) -> tuple[Any, Any]:
    """Forward mode: what `attngrad.attention` returns, and the rate at which it changes as the inputs move.

    `tq` is the direction in which q moves, and so on. Each has its input's shape; an input without one stays still.
    With `return_lse` the result is `((out, lse), (tout, tlse))`.
    """
    problem = prepare(NUMPY, q, k, v, **options)
    inputs = q, k, v, options.get("bias"), options.get("sinks")
    tangents = list(map(_tangent, Gradients._fields, (tq, tk, tv, tbias, tsinks), inputs, problem[1:]))
    call = Call(backends.host_name(backend), problem.settings, True, flag("return_lse", return_lse))
    results = empty_forward(problem, call.for_backward, call.with_lse)
    backends.load(call.backend).forward(problem, results)
    tout, tlse = moved = TANGENT.empty(call, problem, NUMPY_ALLOCATOR)
    wide_out = results.out if results.wide_out is None else results.wide_out
    TANGENT.fill(call.backend, problem, (wide_out, results.statistics, *tangents), moved)
    plain = q.ndim == 2
    return as_returned(results, plain), as_returned(Forward(tout, None, None, tlse if return_lse else None), plain)


def _tangent(name: str, tangent: Array | None, given: Array | None, prepared: Array) -> Array | None:
    """A checked tangent, with the axes that its input has in the problem."""
    if tangent is None:
        return None
    if given is None:
        raise ValueError(f"t{name} is given but {name} is not; pass the {name} that it is a tangent of")
    check_like(f"t{name}", tangent, np.shape(given), name)
    return tangent.reshape(prepared.shape)


def as_returned(results: Forward, plain_tables: bool) -> Any:
    """`out` or `(out, lse)`, without the head axis that (L, D) inputs were given."""
    out = results.out[0] if plain_tables else results.out
    if results.lse is None:
        return out
    return out, results.lse[0] if plain_tables else results.lse
