"""A multi-head layer, backward: one head silenced, and a planted mistake put before the checker."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attngrad import reference
from attngrad.check import MISTAKES, check_layer, right_gradients
from attngrad.lab.form import Form
from attngrad.lab.pages.head import add_head
from attngrad.lab.sheet import Sheet, largest, precise
from attngrad.reference import MultiHeadBackwardSteps, MultiHeadForwardSteps, merge_heads, split_heads
from attngrad.reference.multihead import weight_gradient


class Example(NamedTuple):
    seed: int
    shape: tuple[int, int, int]  # sequences, tokens, width
    heads: int
    input_scale: float
    weight_scale: float
    decimals: int


EXAMPLES = {"three heads": Example(3, (2, 4, 6), 3, 1.0, 0.5, 3), "worked": Example(42, (2, 4, 8), 2, 0.5, 0.1, 4)}
MAX_HEADS = max(example.heads for example in EXAMPLES.values())
# The rest need what this layer lacks: dropout, a soft cap, grouped heads or strided arrays.
PLANTABLE = {name: m for name, m in MISTAKES.items() if m.needs in ("", "mask") and name != "strides-ignored"}


def compute(form: Form) -> dict[str, Any]:
    example = EXAMPLES[form.choice("example", EXAMPLES)]
    silenced, causal = form.integer("silenced", 0, example.heads), form.switch("causal")
    mistake = form.choice("mistake", ["none", *PLANTABLE])
    form.check()

    random = np.random.RandomState(example.seed)
    X = random.randn(*example.shape) * example.input_scale
    Wq, Wk, Wv, Wo = random.randn(4, X.shape[-1], X.shape[-1]) * example.weight_scale
    dout = random.randn(*example.shape)
    steps = reference.multi_head_forward(X, Wq, Wk, Wv, Wo, example.heads, causal=causal)
    whole = reference.multi_head_backward(dout, steps)
    # A head's incoming gradient passes through its own rows of Wo, and through nothing else.
    heard = np.repeat(np.arange(1, example.heads + 1) != silenced, X.shape[-1] // example.heads)
    back = reference.multi_head_backward(dout, replace(steps, Wo=Wo * heard[:, None]))

    sheet = Sheet(example.decimals)
    _add_layer(sheet, dout, steps, back, whole, heard)
    sheet.figures["loss"] = precise(float((steps.out * dout).sum()), 10)
    for head in range(MAX_HEADS):
        sheet.figures[f"head {head + 1}"] = _effect(back, whole, head) if silenced and head < example.heads else ""
    return sheet.as_json(heads=example.heads, report=_add_check(sheet, dout, steps, mistake))


def _add_layer(
    sheet: Sheet,
    dout: NDArray,
    steps: MultiHeadForwardSteps,
    back: MultiHeadBackwardSteps,
    whole: MultiHeadBackwardSteps,
    heard: NDArray,
) -> None:
    """Colours keep the scale of the `whole` pass, so that what a silenced head leaves alone looks unchanged."""
    dout_, X_, concat_ = (sheet.add(*pair) for pair in (("dout", dout), ("X", steps.X), ("concat", steps.concat)))
    W_ = {name: sheet.add(name, getattr(steps, name)) for name in ("Wq", "Wk", "Wv", "Wo")}
    sheet.add("dWo", back.dWo, weight_gradient(concat_, dout_))
    working = np.where(heard, dout_ @ W_["Wo"].T, "this head is silenced")
    dconcat_ = sheet.add("dconcat", back.dconcat, working, largest(whole.dconcat))

    heads = steps.heads.O.shape[1]
    dO, dO_working = split_heads(back.dconcat, heads), split_heads(dconcat_, heads)
    limits = {name: largest(getattr(whole.heads, name)) for name in ("dQ", "dK", "dV")}
    each = []
    for head in range(heads):
        suffix = f" of head {head + 1}"
        inputs = {name: sheet.add(name + suffix, getattr(steps.heads, name)[:, head]) for name in "QKV"}
        inputs["dO"] = sheet.add("dO" + suffix, dO[:, head], dO_working[:, head], largest(whole.dconcat))
        each.append(add_head(sheet, steps.heads, back.heads, inputs, np.s_[:, head], suffix, limits))

    paths = []
    for name in "QKV":
        gradient, weight = f"d{name}", f"W{name.lower()}"
        working = merge_heads(np.stack([terms[gradient] for terms in each], axis=1))
        merged_ = sheet.add(gradient, merge_heads(getattr(back.heads, gradient)), working, limits[gradient])
        limit = largest(getattr(whole, f"d{weight}"))
        sheet.add(f"d{weight}", getattr(back, f"d{weight}"), weight_gradient(X_, merged_), limit)
        path = getattr(back, f"dX_via_{name}")
        paths.append(sheet.add(f"dX via {name}", path, merged_ @ W_[weight].T, largest(whole.dX)))
    sheet.add("dX", back.dX, np.sum(paths, axis=0), largest(whole.dX))


def _effect(back: MultiHeadBackwardSteps, whole: MultiHeadBackwardSteps, head: int) -> str:
    now, before = (np.stack([b.heads.dQ, b.heads.dK, b.heads.dV])[:, :, head] for b in (back, whole))
    if not now.any():
        return "all zero"
    return "same bits" if now.tobytes() == before.tobytes() else f"moved by {precise(largest(now - before), 2)}"


def _add_check(sheet: Sheet, dout: NDArray, steps: MultiHeadForwardSteps, mistake: str) -> dict[str, Any]:
    """The checker is given the gradients alone, and is not told what was planted."""
    right = right_gradients(dout, steps)
    given = right if mistake == "none" else PLANTABLE[mistake].backward(dout, steps)
    report = check_layer(given, dout, steps)
    for name, finding in report.findings.items():
        working = sheet.add(f"planted d{name}", given[name]) - sheet.add(f"right d{name}", right[name])
        sheet.add(f"error in d{name}", given[name] - right[name], working, largest(right[name]) / 4)
        sheet.figures[f"verdict on d{name}"] = (
            f"✗ {precise(100 * finding.error, 3)}% off" if name in report.wrong else "✓ right"
        )
    wrong = ", ".join(f"d{name}" for name in report.wrong)
    sheet.figures["verdict"] = "✓ All five gradients are right" if report.ok else f"✗ Wrong: {wrong}"
    diagnoses = [{"title": d.title, "explanation": d.explanation, "formula": d.formula} for d in report.diagnoses]
    return {"ok": report.ok, "wrong": list(report.wrong), "diagnoses": diagnoses, "planted": mistake != "none"}
