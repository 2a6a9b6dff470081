"""Backward passes with a mistake in them. Each function yields the usual forms of one mistake, or none where the
mistake cannot occur. All of them start from the reference's steps, and change only what the mistake changes.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from attngrad.layout import sum_to_shape
from attngrad.reference import attention
from attngrad.reference.attention import BackwardSteps, ForwardSteps, backward
from attngrad.reference.multihead import (
    MultiHeadForwardSteps,
    merge_heads,
    multi_head_backward,
    split_heads,
    weight_gradient,
)
from attngrad.reference.tables import sum_groups

Forms = Iterator[BackwardSteps]
LayerForms = Iterator[dict[str, NDArray]]  # the gradients of X, Wq, Wk, Wv and Wo
SoftmaxRule = Callable[[NDArray, NDArray], NDArray]  # (p, dp) to dz

TILES = (64, 32, 16, 128, 256, 8, 4, 3, 2)

SOFTMAX_RULES: dict[str, SoftmaxRule] = {
    "jacobian-diagonal": lambda p, dp: p * (1 - p) * dp,
    "row-term-axis": lambda p, dp: p * (dp - (dp * p).sum(axis=-min(2, p.ndim), keepdims=True)),
    "row-term-missing": lambda p, dp: p * dp,
}


def _from_scores(dS: NDArray, steps: ForwardSteps, back: BackwardSteps) -> BackwardSteps:
    """Finish a backward pass from a different dS."""
    tables = steps.tables
    dproducts = dS * steps.cap_slope * tables.scale
    dbias = None if tables.bias_shape is None else sum_to_shape(dS, tables.bias_shape)
    dK = sum_groups(dproducts.mT @ steps.Q, steps.k_shape)
    return replace(back, dS=dS, dQ=dproducts @ steps.K, dK=dK, dbias=dbias)


def _from_weights(A: NDArray, dO: NDArray, steps: ForwardSteps) -> Forms:
    """Backward with weights that are not the forward pass's: with the row term dA·A, then with a fused kernel's."""
    steps = replace(steps, A=A, tables=replace(steps.tables, visible=np.ones(A.shape, bool)))
    back = backward(dO, steps)
    yield back
    yield _from_scores(A * (back.dA - (dO * steps.O).sum(axis=-1, keepdims=True)), steps, back)


def _seeing(visible: NDArray, dO: NDArray, steps: ForwardSteps) -> Forms:
    """Backward with the weights rebuilt under another mask: by a fresh softmax, then from the saved lse."""
    if np.any(visible != steps.tables.visible):
        tables = replace(steps.tables, visible=np.broadcast_to(visible, steps.A.shape))
        rebuilt = attention.forward(steps.Q, steps.K, steps.V, tables)
        yield from _from_weights(rebuilt.A, dO, steps)
        yield from _from_weights(np.exp(rebuilt.S - steps.lse[..., None]), dO, steps)


def scale_to_the(power: int, dO: NDArray, steps: ForwardSteps) -> Forms:
    yield backward(dO, replace(steps, tables=replace(steps.tables, scale=steps.tables.scale**power)))


def scale_from_width(dO: NDArray, steps: ForwardSteps) -> Forms:
    if steps.Q.ndim > 2 and (heads := steps.Q.shape[-3]) > 1:
        yield backward(dO, replace(steps, tables=replace(steps.tables, scale=steps.tables.scale / heads**0.5)))


def dk_not_transposed(dO: NDArray, steps: ForwardSteps) -> Forms:
    if steps.A.shape[-1] == steps.A.shape[-2]:
        back = backward(dO, steps)
        yield replace(back, dK=sum_groups(back.dS * steps.cap_slope * steps.tables.scale @ steps.Q, steps.k_shape))


def dv_not_transposed(dO: NDArray, steps: ForwardSteps) -> Forms:
    if steps.A.shape[-1] == steps.A.shape[-2]:
        yield replace(backward(dO, steps), dV=sum_groups(steps.A * steps.tables.keep @ dO, steps.v_shape))


def softmax_by(rule: str, dO: NDArray, steps: ForwardSteps) -> Forms:
    back = backward(dO, steps)
    yield _from_scores(SOFTMAX_RULES[rule](steps.A, back.dA), steps, back)
    if rule == "row-term-axis" and steps.A.shape[-1] == steps.A.shape[-2]:  # right sums, spread along the wrong axis
        yield _from_scores(steps.A * (back.dA - back.row_term[..., None, :]), steps, back)
        yield _from_scores(steps.A * (back.dA - (back.dA * steps.A).sum(axis=-2)[..., None]), steps, back)


def mask_ignored(dO: NDArray, steps: ForwardSteps) -> Forms:
    yield from _seeing(np.ones((), bool), dO, steps)


def mask_misaligned(dO: NDArray, steps: ForwardSteps) -> Forms:
    visible, (queries, keys) = steps.tables.visible, steps.A.shape[-2:]
    if not visible.all():
        for offset in dict.fromkeys((1, -1, 0, keys - queries, keys - queries + 1, keys - queries - 1)):
            yield from _seeing(np.tri(queries, keys, offset, dtype=bool), dO, steps)
        if queries == keys:
            yield from _seeing(visible.mT, dO, steps)


def groups_overwritten(dO: NDArray, steps: ForwardSteps) -> Forms:
    if steps.K.shape != steps.k_shape:
        back = backward(dO, replace(steps, k_shape=steps.K.shape, v_shape=steps.V.shape))
        dK, dV = (x.reshape(*steps.k_shape[:-2], -1, *x.shape[-2:]) for x in (back.dK, back.dV))
        for member in -1, 0:
            yield replace(back, dK=dK[..., member, :, :], dV=dV[..., member, :, :])
        yield replace(back, dK=dK.mean(axis=-3), dV=dV.mean(axis=-3))
        yield back


def dropout_pattern(dO: NDArray, steps: ForwardSteps) -> Forms:
    if np.any(steps.tables.keep != 1):
        keep = np.roll(steps.tables.keep, 1, axis=-1)
        yield backward(dO, replace(steps, tables=replace(steps.tables, keep=keep)))


def dropout_forgotten(dO: NDArray, steps: ForwardSteps) -> Forms:
    keep = steps.tables.keep
    if np.any(keep != 1):
        for partial in np.ones_like(keep), np.sign(keep):
            forgetful = replace(steps, tables=replace(steps.tables, keep=partial))
            yield from _from_weights(steps.A, dO, forgetful)


def cap_forgotten(dO: NDArray, steps: ForwardSteps) -> Forms:
    if steps.tables.softcap is not None:
        yield backward(dO, replace(steps, cap_slope=1.0))


def partial_tile(dO: NDArray, steps: ForwardSteps) -> Forms:
    queries, keys = steps.A.shape[-2:]
    back = backward(dO, steps)
    ends = dict.fromkeys((queries - queries % tile, keys - keys % tile) for tile in TILES if tile < max(queries, keys))
    for query_end, key_end in ends:
        for rows, columns in dict.fromkeys([(query_end, keys), (queries, key_end), (query_end, key_end)]):
            if rows * columns and (rows, columns) != (queries, keys):
                visited = (np.arange(queries) < rows)[:, None] & (np.arange(keys) < columns)
                dV = sum_groups((steps.A * steps.tables.keep * visited).mT @ dO, steps.v_shape)
                yield _from_scores(back.dS * visited, steps, replace(back, dV=dV))


def swapped(dO: NDArray, steps: ForwardSteps) -> Forms:
    back = backward(dO, steps)
    if back.dQ.shape == back.dK.shape:
        yield replace(back, dQ=back.dK, dK=back.dQ)
    if back.dK.shape == back.dV.shape:
        yield replace(back, dK=back.dV, dV=back.dK)
    if back.dQ.shape == back.dV.shape:
        yield replace(back, dQ=back.dV, dV=back.dQ)


def strides_ignored(dO: NDArray, steps: ForwardSteps) -> Forms:
    def misread(x: NDArray) -> NDArray:
        return x.ravel(order="K").reshape(x.shape)

    if all(x.flags.c_contiguous for x in (dO, steps.Q, steps.K, steps.V)):
        return
    yield backward(misread(dO), steps)
    Q, K, V = misread(steps.Q), misread(steps.K), misread(steps.V)
    for A in steps.A, attention.forward(Q, K, V, steps.tables).A:
        for upstream in dO, misread(dO):
            yield backward(upstream, replace(steps, Q=Q, K=K, V=V, A=A))


def half_precision_sums(dO: NDArray, steps: ForwardSteps) -> Forms:
    def product(left: NDArray, right: NDArray) -> NDArray:
        total = np.zeros((*left.shape[:-1], right.shape[-1]), np.float16)
        for term in range(left.shape[-1]):
            total += left[..., term, None] * right[..., term, None, :]
        return total.astype(left.dtype)

    back = backward(dO, steps)
    dproducts = back.dS * steps.cap_slope * steps.tables.scale
    dK = sum_groups(product(dproducts.mT, steps.Q), steps.k_shape)
    dV = sum_groups(product((steps.A * steps.tables.keep).mT, dO), steps.v_shape)
    yield replace(back, dQ=product(dproducts, steps.K), dK=dK, dV=dV)


def through_projections(
    heads: BackwardSteps, dout: NDArray, steps: MultiHeadForwardSteps, merge: Callable[[NDArray], NDArray] = merge_heads
) -> dict[str, NDArray]:
    """A layer's gradients, from those of its heads."""
    dQ, dK, dV = merge(heads.dQ), merge(heads.dK), merge(heads.dV)
    return {
        "X": dQ @ steps.Wq.T + dK @ steps.Wk.T + dV @ steps.Wv.T,
        "Wq": weight_gradient(steps.X, dQ),
        "Wk": weight_gradient(steps.X, dK),
        "Wv": weight_gradient(steps.X, dV),
        "Wo": weight_gradient(steps.concat, dout),
    }


def into_heads(dout: NDArray, steps: MultiHeadForwardSteps) -> NDArray:
    """dO of every head."""
    return split_heads(dout @ steps.Wo.T, steps.heads.O.shape[-3])


def path_missing(path: str, dout: NDArray, steps: MultiHeadForwardSteps) -> LayerForms:
    back = multi_head_backward(dout, steps)
    yield through_projections(back.heads, dout, steps) | {"X": back.dX - getattr(back, f"dX_via_{path}")}


def batch_not_summed(dout: NDArray, steps: MultiHeadForwardSteps) -> LayerForms:
    if steps.X.ndim > 2:
        heads = multi_head_backward(dout, steps).heads
        each = {f"W{name.lower()}": steps.X.mT @ merge_heads(getattr(heads, f"d{name}")) for name in "QKV"}
        each["Wo"] = steps.concat.mT @ dout
        right = through_projections(heads, dout, steps)
        for collect in lambda dW: dW[-1], lambda dW: dW[0], lambda dW: dW.mean(axis=0), lambda dW: dW:
            yield right | {name: collect(dW.reshape(-1, *dW.shape[-2:])) for name, dW in each.items()}


def heads_misordered(dout: NDArray, steps: MultiHeadForwardSteps) -> LayerForms:
    dO = into_heads(dout, steps)
    merges: tuple[Callable[[NDArray], NDArray], ...] = (
        lambda x: x.reshape(*x.shape[:-3], x.shape[-2], -1),
        lambda x: merge_heads(x[..., ::-1, :, :]),
        lambda x: np.moveaxis(x, -3, -1).reshape(*x.shape[:-3], x.shape[-2], -1),
        merge_heads,
    )
    for upstream in dO, merge_heads(dO).reshape(dO.shape):
        heads = backward(upstream, steps.heads)
        for merge in merges:
            yield through_projections(heads, dout, steps, merge)
