"""The catalogue of known mistakes: what each is, what is right, and a backward pass that makes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from attngrad.check import faulty
from attngrad.check.report import Diagnosis
from attngrad.reference import BackwardSteps, ForwardSteps, MultiHeadForwardSteps, attention_backward


def by_input(back: BackwardSteps) -> dict[str, NDArray]:
    gradients = {"q": back.dQ, "k": back.dK, "v": back.dV, "bias": back.dbias, "sinks": back.dsinks}
    return {name: gradient for name, gradient in gradients.items() if gradient is not None}


def right_gradients(dout: NDArray, steps: ForwardSteps | MultiHeadForwardSteps) -> dict[str, NDArray]:
    """What `Mistake.backward` would return with no mistake."""
    if isinstance(steps, ForwardSteps):
        return by_input(attention_backward(dout, steps))
    return faulty.through_projections(attention_backward(faulty.into_heads(dout, steps), steps.heads), dout, steps)


@dataclass(frozen=True)
class Mistake:
    name: str
    title: str
    explanation: str
    formula: str  # the right one
    in_attention: Callable[[NDArray, ForwardSteps], faulty.Forms] | None = None
    in_layer: Callable[[NDArray, MultiHeadForwardSteps], faulty.LayerForms] | None = None
    needs: str = ""  # what the call must have for the mistake to show: "mask", "dropout", "softcap" or "grouped heads"

    def forms(self, dout: NDArray, steps: ForwardSteps | MultiHeadForwardSteps) -> Iterator[dict[str, NDArray]]:
        """The gradients that each usual form of the mistake gives."""
        if isinstance(steps, ForwardSteps):
            yield from map(by_input, self.in_attention(dout, steps) if self.in_attention else ())
        elif self.in_layer:
            yield from self.in_layer(dout, steps)
        elif self.in_attention:
            for heads in self.in_attention(faulty.into_heads(dout, steps), steps.heads):
                yield faulty.through_projections(heads, dout, steps)

    @np.errstate(all="ignore")
    def backward(self, dout: NDArray, steps: ForwardSteps | MultiHeadForwardSteps) -> dict[str, NDArray]:
        """A backward pass with this mistake, which gives the right gradients where the mistake cannot show.

        After `reference.attention_forward` they are named q, k, v, bias and sinks; after
        `reference.multi_head_forward`, X, Wq, Wk, Wv and Wo.
        """
        return next(self.forms(dout, steps), None) or right_gradients(dout, steps)

    def found_in(self, *inputs: str) -> Diagnosis:
        return Diagnosis(self.name, self.title, self.explanation, self.formula, inputs)


_SCALED = "dQ = dS K · scale,  dK = dSᵀ Q · scale"
_SOFTMAX = "dS = A ⊙ (dA − rowsum(dA ⊙ A)), summed over the keys"
_MASKED = "A = softmax(where(visible, S, −inf)), with the same `visible` in both passes"
_DROPPED = "dV = (A ⊙ keep)ᵀ dO,  dA = (dO Vᵀ) ⊙ keep, with the forward pass's keep = kept / (1 − rate)"

_CATALOGUE = (
    Mistake(
        "scale-missing",
        "the scale is missing",
        "The forward pass multiplies Q Kᵀ by the scale, so the backward pass must multiply by it too, once.",
        _SCALED,
        partial(faulty.scale_to_the, 0),
    ),
    Mistake(
        "scale-twice",
        "the scale is applied twice",
        "It may be in dS and again in the product, or in a Q or K that was scaled in advance.",
        _SCALED,
        partial(faulty.scale_to_the, 2),
    ),
    Mistake(
        "scale-from-width",
        "the scale comes from the model's width",
        "The backward pass divides by the root of all heads' size together, and the forward pass by that of one head.",
        f"{_SCALED}, with the forward pass's scale",
        faulty.scale_from_width,
    ),
    Mistake(
        "dk-not-transposed",
        "dS is not transposed for dK",
        "A key's gradient sums over the queries, which are the rows of dS. With equal lengths no shape objects.",
        "dK = dSᵀ Q · scale",
        faulty.dk_not_transposed,
    ),
    Mistake(
        "dv-not-transposed",
        "A is not transposed for dV",
        "A value's gradient sums over the queries, which are the rows of A. With equal lengths no shape objects.",
        "dV = Aᵀ dO",
        faulty.dv_not_transposed,
    ),
    Mistake(
        "jacobian-diagonal",
        "only the diagonal of the softmax's Jacobian is used",
        "A (1 − A) dA treats each weight alone, as a sigmoid. Raising one score also lowers the rest of its row.",
        _SOFTMAX,
        partial(faulty.softmax_by, "jacobian-diagonal"),
    ),
    Mistake(
        "row-term-axis",
        "the row term is summed on the wrong axis",
        "The term is one number for each query: sum along the axis of the softmax, and keep that axis to broadcast.",
        _SOFTMAX,
        partial(faulty.softmax_by, "row-term-axis"),
    ),
    Mistake(
        "row-term-missing",
        "the row term is missing",
        "A ⊙ dA undoes the exponential, but not the division by the row's sum.",
        _SOFTMAX,
        partial(faulty.softmax_by, "row-term-missing"),
    ),
    Mistake(
        "mask-ignored",
        "the mask is ignored in the backward pass",
        "The weights are recomputed without the mask, so hidden keys get a gradient.",
        _MASKED,
        faulty.mask_ignored,
        needs="mask",
    ),
    Mistake(
        "mask-misaligned",
        "the mask is aligned differently in the backward pass",
        "Its diagonal is off by one, it is transposed, or one pass aligns top-left and the other bottom-right.",
        _MASKED,
        faulty.mask_misaligned,
        needs="mask",
    ),
    Mistake(
        "groups-overwritten",
        "grouped heads are overwritten, not summed",
        "Several query heads read one key head, and each must add its part to that head's gradient.",
        "dK[g] = Σ dS[h]ᵀ Q[h] · scale,  dV[g] = Σ A[h]ᵀ dO[h], over the heads h with h // (Hq // Hkv) = g",
        faulty.groups_overwritten,
        needs="grouped heads",
    ),
    Mistake(
        "dropout-forgotten",
        "dropout, or its factor, is left out of the backward pass",
        "Dropped weights pass no gradient, and kept ones pass it multiplied by 1 / (1 − rate).",
        _DROPPED,
        faulty.dropout_forgotten,
        needs="dropout",
    ),
    Mistake(
        "dropout-pattern",
        "the backward pass uses a different dropout pattern",
        "Both passes must drop the same weights: save the pattern, or the seed and offsets that it was made from.",
        _DROPPED,
        faulty.dropout_pattern,
        needs="dropout",
    ),
    Mistake(
        "softcap-forgotten",
        "the soft cap's derivative is missing",
        "The scores passed through tanh, whose slope falls as they near the cap.",
        "d(Q Kᵀ) = dS ⊙ (1 − tanh²(Q Kᵀ · scale / softcap)) · scale",
        faulty.cap_forgotten,
        needs="softcap",
    ),
    Mistake(
        "partial-tile",
        "the last partial tile is lost",
        "The loop stops after the last whole tile, so the rows beyond it add nothing to the gradients.",
        "tiles = ceil(length / tile), with loads and stores masked at the edge",
        faulty.partial_tile,
    ),
    Mistake(
        "gradients-swapped",
        "two gradients are swapped",
        "The values are right, but are returned as another input's.",
        "return each gradient under its own input's name, or in the order of the inputs",
        faulty.swapped,
    ),
    Mistake(
        "strides-ignored",
        "strides are ignored",
        "An array that is transposed, sliced or broadcast is read as if it were contiguous. dO often is one.",
        "address = Σ index[axis] · stride[axis], with each array's own strides; or make the array contiguous first",
        faulty.strides_ignored,
    ),
    Mistake(
        "half-precision-sum",
        "a sum is accumulated in half precision",
        "The error has the size and spread of 16-bit rounding. A running sum that narrow loses its small terms.",
        "keep running sums in float32 or wider, and round once at the end",
        faulty.half_precision_sums,
    ),
    *(
        Mistake(
            f"path-{path.lower()}-missing",
            f"the path through {path} is missing from dX",
            "X is used three times, for Q, K and V, so three gradients add up in it.",
            "dX = dQ Wqᵀ + dK Wkᵀ + dV Wvᵀ",
            in_layer=partial(faulty.path_missing, path),
        )
        for path in "QKV"
    ),
    Mistake(
        "batch-not-summed",
        "a weight's gradient is not summed over the batch",
        "Every batch entry uses the same weights, so each adds to their gradient.",
        "dW = Σ X[b]ᵀ dY[b], over the batch entries b",
        in_layer=faulty.batch_not_summed,
    ),
    Mistake(
        "heads-misordered",
        "heads are merged in the wrong order",
        "Backward must undo the forward split and merge exactly. A reshape with no transpose mixes tokens and heads.",
        "merged = x.swapaxes(-2, -3).reshape(B, L, H · D) for x of shape (B, H, L, D); splitting is its inverse",
        in_layer=faulty.heads_misordered,
    ),
)

MISTAKES = {mistake.name: mistake for mistake in _CATALOGUE}
