"""Softmax, its Jacobian, and the long and the short way back."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attngrad import reference
from attngrad.lab.form import Form
from attngrad.lab.sheet import Sheet, largest, precise

MAX_SCORES = 8
JACOBIAN_BOUND = 0.25  # p (1 - p) at p = 1/2; a fixed colour scale lets a saturated Jacobian look as pale as it is


def compute(form: Form) -> dict[str, Any]:
    scores = form.integer("scores", 1, MAX_SCORES)
    z, dp = form.table("z", 1, scores, may_hide=True), form.table("dp", 1, scores)
    form.check()

    p = reference.softmax(z)
    J = reference.softmax_jacobian(p[0])
    long_way, short_way = dp @ J, reference.softmax_backward(p, dp)

    sheet = Sheet(decimals=4)
    z_, dp_ = sheet.add("z", z), sheet.add("dp", dp)
    p_ = sheet.add("p", p, softmax_working(z_, np.isfinite(z)), limit=1)
    J_ = sheet.add("J", J, reference.softmax_jacobian(p_[0]), JACOBIAN_BOUND)
    sheet.add("row sum", J.sum(axis=1, keepdims=True), J_.sum(axis=1, keepdims=True), JACOBIAN_BOUND)
    mean_ = sheet.add("dp·p", dp @ p.T, dp_ @ p_.T, largest(dp))
    excess_ = sheet.add("dp − dp·p", dp - dp @ p.T, dp_ - mean_, largest(dp))
    sheet.add("dz (long way)", long_way, dp_ @ J_, JACOBIAN_BOUND * largest(dp))
    sheet.add("dz (short way)", short_way, p_ * excess_, JACOBIAN_BOUND * largest(dp))

    sheet.figures = {
        "largest in J": precise(largest(J), 3),
        "largest in dz": precise(largest(short_way), 3),
        "gap between the ways": precise(largest(long_way - short_way), 2),
        "entries of J": str(J.size),
    }
    return sheet.as_json(sliders=np.where(np.isfinite(z), z, np.finfo(z.dtype).min)[0].tolist())


def softmax_working(scores: NDArray, visible: NDArray) -> NDArray:
    """The working of each weight, from the terms of the scores."""
    raised = np.exp(scores)
    return np.where(visible, raised / raised.sum(axis=-1, keepdims=True), "a hidden score gets no weight")
