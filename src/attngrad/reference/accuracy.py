"""The accuracy rule: how far a correct kernel may lie from the float64 result, in the L2 norm of a whole tensor.

The allowance is twice the error of the plain formula in the same dtype, plus the dtype's epsilon times the norm of
that formula on absolute values with its subtractions turned into additions. Without the second term a correct fused
kernel would fail wherever dS cancels exactly, as it does with one key.

In float64 the plain formula is the oracle itself, so its error cannot be measured. It is estimated as the float32
error times the ratio of the epsilons, and counted a third time because the oracle is off by as much.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Unpack

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import Options
from attngrad.layout import sum_to_shape, wide_dtype
from attngrad.reference.attention import ForwardSteps, attention_backward, attention_forward, forward
from attngrad.reference.softmax import softmax
from attngrad.reference.tables import sum_groups


class Expected(NamedTuple):
    value: NDArray  # in float64, from the same rounded inputs
    allowance: float

    def error(self, result: NDArray) -> float:
        """The distance from the right value; NaN if the result holds one. Matching infinities are no error."""
        result = np.asarray(result).astype(np.float64)
        differs = result != self.value
        return float(np.linalg.norm(result[differs] - self.value[differs]))

    def accepts(self, result: NDArray) -> bool:
        return result.shape == self.value.shape and self.error(result) <= self.allowance


@np.errstate(all="ignore")
def expected_results(
    q: NDArray,
    k: NDArray,
    v: NDArray,
    dout: NDArray,
    dlse: NDArray | None = None,
    *,
    keep: NDArray | None = None,
    **options: Unpack[Options],
) -> dict[str, Expected]:
    """What a kernel working in q's dtype should give for "out", "lse", "dq", "dk", "dv", "dbias" and "dsinks".

    `keep` is for a kernel with a dropout pattern of its own: (..., Hq, Lq, Lk), holding 0 and 1 / (1 - rate).
    """
    Q, K, V = (x.astype(np.float64) for x in (q, k, v))
    steps = attention_forward(Q, K, V, **options)
    if keep is not None:
        steps = forward(Q, K, V, replace(steps.tables, keep=keep))
    dO = dout.astype(np.float64)
    dlse = np.zeros(steps.lse.shape) if dlse is None else dlse.astype(np.float64)
    back = attention_backward(dO, steps, dlse=dlse)
    exact = {"out": steps.O, "lse": steps.lse, "dq": back.dQ, "dk": back.dK, "dv": back.dV}
    exact |= {name: value for name, value in (("dbias", back.dbias), ("dsinks", back.dsinks)) if value is not None}

    plain_dtype, factor = (np.dtype(np.float32), 3 * 2.0**-29) if q.dtype == np.float64 else (q.dtype, 2)
    plain = _plain_formula(steps, dO, dlse, plain_dtype)
    magnitudes = _magnitudes(steps, dO, dlse)
    expected = {}
    for name, value in exact.items():
        # A gradient comes back in its input's dtype, which for bias and sinks may be coarser than q's.
        own_dtype = np.asarray(options.get(name[1:], q)).dtype
        epsilon = max(float(ml_dtypes.finfo(dtype).eps) for dtype in (q.dtype, own_dtype))
        plain_error = Expected(value, 0).error(plain[name].astype(own_dtype))
        if not np.isfinite(plain_error):  # the plain formula overflowed, which excuses nothing
            plain_error = 0
        expected[name] = Expected(
            value, factor * plain_error + epsilon * float(np.linalg.norm(magnitudes[name].ravel()))
        )
    return expected


def _plain_formula(steps: ForwardSteps, dO: NDArray, dlse: NDArray, dtype: np.dtype) -> dict[str, NDArray]:
    """As a framework computes it: each operation sums in the wide dtype and rounds its result to `dtype`."""
    tables, wide = steps.tables, wide_dtype(dtype)

    def rounded(x: NDArray) -> NDArray:
        return x.astype(dtype, copy=False).astype(wide, copy=False)

    Q, K, V, dO, dlse = (x.astype(wide) for x in (steps.Q, steps.K, steps.V, dO, dlse))
    S = rounded(rounded(Q @ K.mT) * tables.scale)
    cap_slope: NDArray | float = 1.0
    if tables.softcap is not None:
        squashed = rounded(np.tanh(rounded(S / tables.softcap)))
        S, cap_slope = rounded(tables.softcap * squashed), 1 - squashed**2
    S = np.where(tables.visible, rounded(S + rounded(tables.bias)), -np.inf)
    with_sink = np.concatenate([S, rounded(tables.sinks)], axis=-1)
    weights = rounded(softmax(with_sink))
    results = _from_weights(steps, weights, (Q, K, V, dO, dlse), cap_slope * tables.scale, rounded, np.subtract)
    return results | {"lse": rounded(np.logaddexp.reduce(with_sink.astype(np.float64), axis=-1))}


def _magnitudes(steps: ForwardSteps, dO: NDArray, dlse: NDArray) -> dict[str, NDArray]:
    weights = np.concatenate([steps.A, steps.A_sink], axis=-1)
    inputs = tuple(np.abs(x) for x in (steps.Q, steps.K, steps.V, dO, dlse))
    slope = (2 - steps.cap_slope) * abs(steps.tables.scale)  # 1 - tanh² becomes 1 + tanh²
    results = _from_weights(steps, weights, inputs, slope, lambda x: x, np.add)
    # A relative error in a row's sum is an absolute one in its logarithm, hence the 1.
    return results | {"lse": np.where(np.isfinite(steps.lse), np.abs(steps.lse) + 1, 0)}


def _from_weights(
    steps: ForwardSteps,
    weights: NDArray,
    inputs: tuple[NDArray, ...],
    slope: NDArray | float,
    rounded: Callable[[NDArray], NDArray],
    minus: np.ufunc,
) -> dict[str, NDArray]:
    """All that follows the softmax, with a choice of rounding and subtraction. The last weight is the sink's."""
    Q, K, V, dO, dlse = inputs
    tables, A = steps.tables, weights[..., :-1]
    keep = tables.keep.astype(A.dtype)
    dropped = rounded(A * keep)
    dA = rounded(rounded(dO @ V.mT) * keep)
    mean = minus((dA * A).sum(axis=-1), dlse)[..., None]
    dS = rounded(A * minus(dA, mean))
    dproducts = rounded(dS * slope)
    results = {
        "out": dropped @ V,
        "dq": dproducts @ K,
        "dk": sum_groups(rounded(dproducts.mT @ Q), steps.k_shape),
        "dv": sum_groups(rounded(dropped.mT @ dO), steps.v_shape),
    }
    if tables.bias_shape is not None:
        results["dbias"] = sum_to_shape(dS, tables.bias_shape)
    if tables.sinks_shape is not None:
        dsinks = rounded(weights[..., -1:] * minus(0, mean)).sum(axis=(-2, -1))
        results["dsinks"] = sum_to_shape(dsinks, tables.sinks_shape)
    return {name: rounded(value) for name, value in results.items()}
