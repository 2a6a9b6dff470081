"""The step of multi-head attention in which each head attends: on the fused kernel, or on the plain formula."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from attngrad.arguments import NUMPY, Options, prepare
from attngrad.explicit import attention_backward, attention_forward
from attngrad.layout import wide_dtype
from attngrad.nn.layer import Layer
from attngrad.problem import Gradients
from attngrad.reference import attention as plain
from attngrad.reference.tables import per_query_head, write_out


class FusedHeads(Layer):
    """Keeps q, k, v, the output and each row's statistics, and finds the weights again tile by tile."""

    def forward(self, q: NDArray, k: NDArray, v: NDArray, options: Options) -> NDArray:
        out, saved = attention_forward(q, k, v, **options)
        self._keep(saved=saved)
        return out

    def backward(self, dout: NDArray) -> Gradients:
        return attention_backward(dout, *self._recall("saved"))

    def kept(self) -> dict[str, NDArray]:
        arrays = self._cache["saved"].arrays if self._cache else {}
        return {name: array for name, array in arrays.items() if name != "seed"}


class PlainHeads(Layer):
    """Keeps q, k, v and the weights (..., heads, L, L), as the textbook does. The reference does the arithmetic."""

    def forward(self, q: NDArray, k: NDArray, v: NDArray, options: Options) -> NDArray:
        steps = plain.attention_forward(q, k, v, **options)
        self._keep(
            q=q,
            k=k,
            v=v,
            weights=steps.A.astype(q.dtype),
            sink_weights=0.0 if options.get("sinks") is None else steps.A_sink.copy(),
            cap_slope=steps.cap_slope,
            options=options,
            shapes={"bias_shape": steps.tables.bias_shape, "sinks_shape": steps.tables.sinks_shape},
        )
        return steps.O.astype(q.dtype, copy=False)

    def backward(self, dout: NDArray) -> Gradients:
        back = plain.backward(dout.astype(wide_dtype(dout.dtype), copy=False), self._forward_steps())
        dq, dk, dv = (gradient.astype(dout.dtype, copy=False) for gradient in (back.dQ, back.dK, back.dV))
        return Gradients(dq, dk, dv, back.dbias, back.dsinks)

    def _forward_steps(self) -> plain.ForwardSteps:
        """As much of the reference's record as its backward pass reads, from the little that was kept."""
        A_sink, cap_slope, options, shapes = self._recall("sink_weights", "cap_slope", "options", "shapes")
        Q, K, V, A = (x.astype(wide_dtype(x.dtype), copy=False) for x in self._recall("q", "k", "v", "weights"))
        tables = replace(write_out(prepare(NUMPY, Q, K, V, **options), Q.dtype), **shapes)
        unread = np.empty(0)
        return plain.ForwardSteps(
            Q=Q,
            K=per_query_head(K, Q, tables),
            V=per_query_head(V, Q, tables),
            S=unread,
            A=A,
            O=unread,
            lse=np.where(A.any(axis=-1), 0, -np.inf),  # read only for whether a row saw any key
            A_sink=A_sink,
            cap_slope=cap_slope,
            tables=tables,
            k_shape=K.shape,
            v_shape=V.shape,
        )


KINDS: dict[str, type[FusedHeads | PlainHeads]] = {"fused": FusedHeads, "plain": PlainHeads}
