"""A case as a function to time, for attngrad and by each route that a peer offers. A job returns (out, *gradients)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import attngrad
from attngrad.bench.cases import Case
from attngrad.bench.timing import Job
from attngrad.problem import Array

# Routes that write out the scores, or a mask, are not tried past these sizes: each needs several gigabytes there.
MAX_SCORES, MAX_MASK = 2**26, 2**28
_SMALL_SCORES = 2**20  # up to here, PyTorch's plain formula may beat its fused one
_WINDOW_SLICE = 256


def ours_in_numpy(case: Case) -> Job:
    (inputs, dout), options = case.draw(), case.options()

    def job() -> tuple[Array, ...]:
        out, saved = attngrad.attention_forward(**inputs, **options)
        return out, *(grad for grad in attngrad.attention_backward(dout, saved) if grad is not None)

    return (lambda: (attngrad.attention(**inputs, **options),)) if case.forward_only else job


def ours_in_pytorch(case: Case) -> Job:
    options = {name: _tensor(x) if isinstance(x, np.ndarray) else x for name, x in case.options().items()}
    return _pytorch_job(case, functools.partial(attngrad.attention, **options))


def numpy_routes(case: Case) -> dict[str, Job]:
    (inputs, dout), options = case.draw(), case.options()

    def job() -> tuple[Array, ...]:
        steps = attngrad.reference.attention_forward(**inputs, **options)
        if case.forward_only:
            return (steps.O,)
        back = attngrad.reference.attention_backward(dout, steps)
        return steps.O, *(grad for grad in (back.dQ, back.dK, back.dV, back.dbias, back.dsinks) if grad is not None)

    return {"plain": job} if case.scores <= MAX_SCORES else {}


def pytorch_routes(case: Case) -> dict[str, Job]:
    """FlexAttention is absent because it has no backward pass on the CPU."""
    import torch

    sdpa = functools.partial(torch._C._nn.scaled_dot_product_attention, enable_gqa=case.key_heads is not None)
    if case.sliced_peer:
        return {"sliced": _pytorch_job(case, _sliced(case, sdpa))}
    beyond_sdpa = bool(case.softcap or case.sinks)
    unfused = beyond_sdpa or case.bias or case.dropout > 0
    if (unfused and case.scores > MAX_SCORES) or (case.needs_mask and case.length * case.key_count > MAX_MASK):
        return {}

    routes: dict[str, Callable[..., Array]] = {}
    masked = case.needs_mask or (case.causal and case.bias)
    plain = unfused or case.scores <= _SMALL_SCORES
    hiding = _tensor(_hiding(case)) if masked or (plain and case.causal) else None
    if not beyond_sdpa:
        routes["sdpa, mask" if masked else "sdpa"] = lambda q, k, v, bias=None: sdpa(
            q, k, v, _sum(bias, hiding) if masked else bias, case.dropout, case.causal and not masked
        )
    if plain:
        drop = functools.partial(torch.nn.functional.dropout, p=case.dropout)
        routes["plain"] = functools.partial(_plain_formula, case, torch, torch.softmax, drop, hiding)
    return {name: _pytorch_job(case, route) for name, route in routes.items()}


def jax_routes(case: Case) -> dict[str, Job]:
    import jax

    if case.scores > MAX_SCORES or case.sliced_peer or jax.dtypes.canonicalize_dtype(case.dtype) != case.dtype:
        return {}

    def own(key: Array, hiding: Array, q: Array, k: Array, v: Array, bias: Array | None = None) -> Array:
        q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
        return jax.nn.dot_product_attention(q, k, v, _sum(bias, hiding)).swapaxes(1, 2)

    def plain(key: Array, hiding: Array, **inputs: Array) -> Array:
        def drop(weights: Array) -> Array:
            return weights * jax.random.bernoulli(key, 1 - case.dropout, weights.shape) / (1 - case.dropout)

        return _plain_formula(case, jax.numpy, jax.nn.softmax, drop, hiding, **inputs)

    @functools.partial(jax.jit, static_argnums=0)
    def passes(attend: Any, inputs: dict[str, Array], dout: Array, *constants: Array) -> tuple[Array, ...]:
        out, backward = jax.vjp(lambda inputs: attend(*constants, **inputs), inputs)
        if case.forward_only:
            return (out,)
        (grads,) = backward(dout)
        return out, *(grads[name] for name in attngrad.Gradients._fields if name in grads)

    def job(attend: Any) -> Job:
        return lambda: jax.block_until_ready(passes(attend, *arguments))

    hiding = _hiding(case) if case.causal or case.needs_mask else None
    arguments = jax.device_put((*case.draw(), jax.random.key(0), hiding), jax.devices("cpu")[0])
    if case.dropout or case.softcap or case.sinks or case.dtype == "float16":  # its own function has none on a CPU
        return {"plain": job(plain)}
    return {"jax.nn": job(own), "plain": job(plain)}


def _plain_formula(case: Case, xp: Any, softmax: Any, drop: Any, hiding: Array | None, **inputs: Array) -> Array:
    """Attention as models write it out, in PyTorch or JAX. A group's queries are stacked, so K and V are not copied."""
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    rows, groups = q.shape[:-1], k.shape[:2]
    scores = ((q * case.head_size**-0.5).reshape(*groups, -1, case.head_size) @ k.mT).reshape(*rows, -1)
    if case.softcap:
        scores = case.softcap * xp.tanh(scores / case.softcap)
    scores = _sum(scores, _sum(inputs.get("bias"), hiding))
    if case.sinks:
        column = xp.broadcast_to(inputs["sinks"][:, None, None], (*rows, 1))
        weights = softmax(xp.concatenate([scores, column], axis=-1), -1)[..., :-1]
    else:
        weights = softmax(scores, -1)
    if case.dropout:
        weights = drop(weights)
    return (weights.reshape(*groups, -1, case.key_count) @ v).reshape(q.shape)


def _sliced(case: Case, sdpa: Callable[..., Array]) -> Callable[..., Array]:
    """What a user can write to skip hidden keys: one causal call for each document, or each run of queries."""
    import torch

    first, _ = case.visible_range()
    starts = np.unique(first) if case.documents else np.arange(0, case.length, _WINDOW_SLICE)
    sizes, calls = np.diff(starts, append=case.length).tolist(), []
    for block, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        earliest = starts.searchsorted(first[start], "right") - 1
        region = slice(start, start + size), slice(starts[earliest], start + size)
        calls.append((block, slice(earliest, block + 1), None if case.documents else _tensor(_hiding(case, *region))))

    def joined(blocks: Array) -> Array:
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=-2)

    def attend(q: Array, k: Array, v: Array) -> Array:
        q, k, v = (x.split(sizes, dim=-2) for x in (q, k, v))  # a slice's gradient would be as large as the whole
        return joined([sdpa(q[i], joined(k[j]), joined(v[j]), mask, is_causal=mask is None) for i, j, mask in calls])

    return attend


def _pytorch_job(case: Case, attend: Callable[..., Array]) -> Job:
    import torch

    arrays, upstream = case.draw()
    inputs = {name: _tensor(array).requires_grad_(not case.forward_only) for name, array in arrays.items()}
    leaves, dout = list(inputs.values()), _tensor(upstream)

    def job() -> tuple[Array, ...]:
        out = attend(**inputs)
        return (out,) if case.forward_only else (out, *torch.autograd.grad(out, leaves, dout))

    return job


def _tensor(array: np.ndarray) -> Array:
    """A copy in memory of PyTorch's own, which is aligned as its kernels like."""
    import torch

    return torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name)).clone()


def _hiding(case: Case, *region: slice) -> np.ndarray:
    """The additive form, which spares PyTorch a conversion in each call."""
    return np.where(case.visible(*region), np.float32(0), np.float32(-np.inf)).astype(case.dtype, copy=False)


def _sum(first: Array | None, second: Array | None) -> Any:
    return first if second is None else second if first is None else first + second
