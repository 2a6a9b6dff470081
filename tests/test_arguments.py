"""Bad calls are refused, through each interface, with a message that names the cause."""

import numpy as np
import pytest
import torch

import attngrad
from tests.conformance.interfaces import as_tensor
from tests.conformance.route import map_arrays


def floats(*shape):
    return np.zeros(shape, np.float32)


GOOD = {"q": floats(2, 4, 5, 8), "k": floats(2, 2, 7, 8), "v": floats(2, 2, 7, 3)}
BAD = [
    ({"q": [[1.0]]}, TypeError, "q is a list"),
    ({"k": None}, TypeError, "k is a NoneType"),
    ({"v": np.zeros((2, 2, 7, 3))}, TypeError, "share a dtype; got float32, float32 and float64"),
    ({name: array.astype(np.int32) for name, array in GOOD.items()}, TypeError, "q has dtype int32"),
    ({"q": floats(4, 5, 8)}, ValueError, "same number of axes"),
    ({"q": floats(2, 4, 5, 9)}, ValueError, "head size 9 but k has 8"),
    ({"v": floats(2, 2, 6, 3)}, ValueError, r"7 keys but v has 6.*\(2, 2, 6, 3\)"),
    ({"q": floats(3, 4, 5, 8)}, ValueError, "same batch axes"),
    ({"v": floats(2, 1, 7, 3)}, ValueError, "2 heads but v has 1"),
    ({"q": floats(2, 3, 5, 8)}, ValueError, "3 heads are not a multiple of k's 2"),
    ({"v": floats(2, 2, 7, 0)}, ValueError, "head sizes"),
    ({"is_causal": True}, TypeError, "no option 'is_causal'.*causal"),
    ({"causal": True}, ValueError, "need q_offset.*Lk - Lq = 2"),
    ({"window": (1, 1)}, ValueError, "need q_offset"),
    ({"alibi": floats(4)}, ValueError, "need q_offset"),
    ({"causal": "no"}, TypeError, "causal is 'no'"),
    ({"q_offset": 1.5}, TypeError, "q_offset is a float"),
    ({"q_offset": 2**40}, ValueError, "q_offset is 1099511627776"),
    ({"q_offset": np.zeros((2, 4), np.int64)}, ValueError, "q_offset has shape"),
    ({"window": 3}, TypeError, "window is 3; expected a pair"),
    ({"window": (-1, -1)}, ValueError, "left bound is -1.*None for no bound"),
    ({"scale": float("nan")}, ValueError, "scale is nan"),
    ({"scale": floats(1)}, TypeError, "scale is a"),
    ({"softcap": 0.0}, ValueError, "softcap is 0.0"),
    ({"dropout": 1.5}, ValueError, "dropout is 1.5"),
    ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed is a float"),
    ({"mask": floats(5, 7)}, TypeError, "additive mask as bias"),
    ({"mask": np.ones((2, 5, 7), bool)}, ValueError, r"mask has shape \(2, 5, 7\); expected 2 axes"),
    ({"mask": np.ones((7, 5), bool)}, ValueError, "does not broadcast"),
    ({"bias": np.ones((5, 7), bool)}, TypeError, "boolean table as mask"),
    ({"bias": floats(4, 5, 7)}, ValueError, "bias has shape"),
    ({"key_mask": np.ones((2, 7), np.int64)}, TypeError, "key_mask has dtype int64"),
    ({"key_mask": np.ones((2, 2, 7), bool)}, ValueError, "no head axis"),
    ({"key_mask": np.ones((2, 5), bool)}, ValueError, r"expected \(2, 7\)"),
    ({"segments": np.zeros((2, 7), np.int32)}, ValueError, "must be a pair"),
    ({"segments": (floats(2, 5), floats(2, 7))}, TypeError, "expected integers"),
    ({"sinks": floats(2)}, ValueError, r"one value a query head, \(4,\)"),
    ({"return_lse": 1}, TypeError, "return_lse is 1"),
    ({"backend": "cuda"}, ValueError, "backend is 'cuda'"),
]


@pytest.mark.parametrize("convert", [np.asarray, as_tensor], ids=["numpy", "torch"])
@pytest.mark.parametrize(("change", "error", "message"), BAD, ids=[message for *_, message in BAD])
def test_a_bad_call_is_refused(convert, change, error, message):
    with pytest.raises(error, match=message):
        attngrad.attention(**map_arrays(convert, GOOD | change))


def test_arrays_of_two_kinds_are_refused():
    with pytest.raises(TypeError, match=r"k is a torch\.Tensor"):
        attngrad.attention(**GOOD | {"k": as_tensor(GOOD["k"])})
    with pytest.raises(TypeError, match=r"bias is a torch\.Tensor"):
        attngrad.attention(**GOOD, bias=torch.zeros(5, 7))


def test_tensors_on_two_devices_are_refused():
    tensors = map_arrays(as_tensor, GOOD)
    with pytest.raises(ValueError, match="v is on meta but q is on cpu"):
        attngrad.attention(**tensors | {"v": tensors["v"].to("meta")})


def test_a_bad_backward_call_is_refused():
    out, saved = attngrad.attention_forward(**GOOD)
    with pytest.raises(ValueError, match=r"dout has shape \(2, 4, 5, 8\)"):
        attngrad.attention_backward(GOOD["q"], saved)
    with pytest.raises(ValueError, match="dlse has shape"):
        attngrad.attention_backward(out, saved, dlse=out)
    with pytest.raises(TypeError, match="second result of attention_forward"):
        attngrad.attention_backward(saved, out)
