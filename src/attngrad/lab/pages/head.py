"""One head, forward and backward, and the same gradients again tile by tile."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad import reference
from attngrad.lab.form import Form
from attngrad.lab.pages.softmax import softmax_working
from attngrad.lab.sheet import Sheet, Term, largest, precise
from attngrad.reference import BackwardSteps, ForwardSteps
from attngrad.reference.softmax import row_statistics
from attngrad.reference.tiled import tiles

MAX_SIZE = 8


def compute(form: Form) -> dict[str, Any]:
    queries, keys, key_size, value_size, tile = (
        form.integer(field, 1, MAX_SIZE) for field in ("queries", "keys", "key_size", "value_size", "tile")
    )
    Q, K = form.table("Q", queries, key_size), form.table("K", keys, key_size)
    V, dO = form.table("V", keys, value_size), form.table("dO", queries, value_size)
    causal, position = form.switch("causal"), form.integer("position", 1, MAX_SIZE**2)
    form.check()

    steps = reference.attention_forward(Q, K, V, causal=causal, q_offset=keys - queries)
    back = reference.attention_backward(dO, steps)

    sheet = Sheet()
    terms = {name: sheet.add(name, values) for name, values in (("Q", Q), ("K", K), ("V", V), ("dO", dO))}
    terms = add_head(sheet, steps, back, terms)
    from_output = (dO * steps.O).sum(axis=-1, keepdims=True)
    sheet.add("dO·O", from_output, (terms["dO"] * terms["O"]).sum(axis=-1, keepdims=True), largest(back.dA))
    sheet.figures["alignment"] = "The mask lines up the last query with the last key." * (causal and queries != keys)
    return sheet.as_json(tiles=_add_tiles(sheet, steps, back, dO, terms, tile, position))


def add_head(
    sheet: Sheet,
    steps: ForwardSteps,
    back: BackwardSteps,
    inputs: dict[str, NDArray],
    head: Any = ...,
    suffix: str = "",
    limits: dict[str, float] | None = None,
) -> dict[str, NDArray]:
    """Show all that one head computes. Takes the terms of Q, K, V and dO, and returns those of every table.

    Where the steps hold several heads, `head` is the index that picks one and `suffix` ends its tables' names.
    """
    terms = dict(inputs)
    limits = {"A": 1, "dA·A": largest(back.dA)} | (limits or {})

    def add(name: str, values: NDArray, working: NDArray) -> NDArray:
        terms[name] = sheet.add(name + suffix, values[head], working, limits.get(name))
        return terms[name]

    Q, K, V, dO = (inputs[name] for name in ("Q", "K", "V", "dO"))
    root, visible = _root_of_size(Q), steps.tables.visible[head]
    S = add("S", steps.S, np.where(visible, Q @ K.mT / root, "hidden: this key comes after the query"))
    A = add("A", steps.A, softmax_working(S, visible))
    add("O", steps.O, A @ V)
    add("dV", back.dV, A.mT @ dO)
    dA = add("dA", back.dA, np.where(visible.any(axis=-1, keepdims=True), dO @ V.mT, "this query sees no key"))
    row_term = add("dA·A", back.row_term[..., None], (dA * A).sum(axis=-1, keepdims=True))
    dS = add("dS", back.dS, A * (dA - row_term))
    add("dQ", back.dQ, dS @ K / root)
    add("dK", back.dK, dS.mT @ Q / root)
    return terms


def _root_of_size(Q: NDArray) -> NDArray:
    return np.array(Term(f"√{Q.shape[-1]}"))


def _add_tiles(
    sheet: Sheet,
    steps: ForwardSteps,
    back: BackwardSteps,
    dO: NDArray,
    terms: dict[str, NDArray],
    size: int,
    position: int,
) -> dict[str, Any]:
    """Show the fused backward pass as it finishes tile number `position`, and say what state each weight is in."""
    order = list(itertools.product(tiles(len(steps.Q), size), tiles(len(steps.K), size)))
    position, visible = min(position, len(order)), steps.tables.visible
    states = np.full(visible.shape, "waiting", dtype=object)
    for number, tile in enumerate(order, start=1):
        if not visible[tile].any():
            states[tile] = "skipped"
        elif number <= position:
            states[tile] = "live" if number == position else "forgotten"
    visited = visible & ((states == "live") | (states == "forgotten"))

    peak, total = row_statistics(steps.S)
    sees_a_key = visible.any(axis=1, keepdims=True)
    peak_ = sheet.add("max", np.where(sees_a_key, peak, -np.inf), "the largest score in this row of S")
    working = np.exp(terms["S"] - peak_).sum(axis=1, keepdims=True)
    total_ = sheet.add("sum", total, np.where(sees_a_key, working, "this query sees no key"))
    rebuilt = np.exp(terms["Q"] @ terms["K"].T / _root_of_size(steps.Q) - peak_) / total_
    sheet.add("A (rebuilt)", steps.A, np.where(visible, rebuilt, "a hidden score gets no weight"), limit=1)

    # The tiled reference has no mask, so each query is given the keys that it has met so far.
    dQ, dK, dV = np.zeros(back.dQ.shape), np.zeros(back.dK.shape), np.zeros(back.dV.shape)
    for query, met in enumerate(visited):
        row = slice(query, query + 1)
        saved = steps.Q[row], steps.K[met], steps.V[met], steps.O[row], peak[row], total[row]
        dQ[row], dK_met, dV_met = reference.tiled_backward(dO[row], *saved, tile=size)
        dK[met] += dK_met
        dV[met] += dV_met

    root = _root_of_size(steps.Q)
    for name, partial, whole, working in (
        ("dV", dV, back.dV, _partial_product(terms["A"].T, terms["dO"], visited.T)),
        ("dQ", dQ, back.dQ, _partial_product(terms["dS"], terms["K"] / root, visited)),
        ("dK", dK, back.dK, _partial_product(terms["dS"].T, terms["Q"] / root, visited.T)),
    ):
        sheet.add(f"{name} so far", partial, working, largest(whole))
    sheet.figures |= {
        "tile": f"Tile {position} of {len(order)}",
        "weights held": f"{(states == 'live').sum()} of {states.size}",
        "gap to the full pass": precise(largest(dQ - back.dQ, dK - back.dK, dV - back.dV), 2),
    }
    return {"position": position, "count": len(order), "states": states.tolist()}


def _partial_product(left: NDArray, right: NDArray, included: NDArray) -> NDArray:
    """The working of `left @ right` with only the included entries of `left`."""
    nothing = np.full(right.shape[1], "no tile has added to this yet", dtype=object)
    return np.array([row[met] @ right[met] if met.any() else nothing for row, met in zip(left, included, strict=True)])
