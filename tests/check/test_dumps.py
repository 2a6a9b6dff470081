import ml_dtypes
import numpy as np
import pytest

from attngrad import reference
from attngrad.check import blocks, check_results, dumps

rng = np.random.default_rng(0)
Q, K, V, DOUT = (rng.normal(size=(2, *shape)).astype("f") for shape in ((6, 23, 5), (3, 31, 5), (3, 31, 4), (6, 23, 4)))
OPTIONS = [
    {"causal": True, "q_offset": 8, "bias": rng.normal(size=(23, 31)), "dropout": 0.2, "seed": 5},
    {"window": (9, 2), "q_offset": rng.integers(5, size=(2, 23)), "bias": rng.normal(size=(2, 1, 1, 31))},
    {"segments": (np.arange(23) // 9, np.arange(31) // 12), "mask": rng.random((23, 31)) < 0.7, "sinks": np.ones(6)},
    {"alibi": rng.random(6), "sinks": rng.random(6), "q_offset": 3, "key_mask": rng.random((2, 31)) < 0.8},
]


def results(q=Q, **options):
    steps = reference.attention_forward(q, K, V, **options)
    back = reference.attention_backward(DOUT, steps)
    found = {"out": steps.O, "dq": back.dQ, "dk": back.dK, "dv": back.dV, "dbias": back.dbias, "dsinks": back.dsinks}
    return {name: x for name, x in found.items() if x is not None}


@pytest.mark.parametrize("scores_at_once", [400, 700, 2000, 2**21])
@pytest.mark.parametrize("options", OPTIONS)
def test_whole_or_in_blocks(options, scores_at_once, monkeypatch):
    monkeypatch.setattr(dumps, "SCORES_AT_ONCE", scores_at_once)
    found = results(**options)
    check_results(Q, K, V, DOUT, found, **options).assert_ok()
    found["dk"][1, 2, 7] = 0
    report = check_results(Q, K, V, DOUT, found, **options)
    assert (report.wrong, report.findings["k"].region) == (["k"], ((1, 2), (2, 3), (7, 8), (0, 5)))


def test_blocks_of_a_plain_table(monkeypatch):
    monkeypatch.setattr(dumps, "SCORES_AT_ONCE", 100)
    q, k, v, dout = (x[0, 0] for x in (Q, K, V, DOUT))
    options = OPTIONS[0] | {"sinks": np.ones(1), "key_mask": np.arange(31) < 29}
    back = reference.attention_backward(dout, reference.attention_forward(q, k, v, **options))
    found = {"dq": back.dQ, "dk": back.dK, "dbias": back.dbias, "dsinks": 2 * back.dsinks}
    assert check_results(q, k, v, dout, found, **options).wrong == ["sinks"]


def test_the_work_on_keys_grows_no_faster_than_the_batch(monkeypatch):
    expectations, keys_read = blocks.expectations, []

    def counted(arguments, keep):
        keys_read[-1] += arguments["k"].size
        return expectations(arguments, keep)

    monkeypatch.setattr(dumps, "SCORES_AT_ONCE", 1024)
    monkeypatch.setattr(blocks, "expectations", counted)
    for batch in 2, 20:
        keys_read.append(0)
        x = np.ones((batch, 2, 32, 8))
        assert check_results(x, x, x, x, {"out": x}).ok
    assert keys_read[1] == 10 * keys_read[0]


def test_a_wide_allowance_does_not_pass_a_large_error():
    q, k, v, dout = np.random.default_rng(0).normal(size=(4, 512, 128)).astype(ml_dtypes.bfloat16)
    dq = reference.attention_backward(dout, reference.attention_forward(q, k, v)).dQ
    right, scaled, cut = (check_results(q, k, v, dout, {"dq": x}) for x in (dq, 1.1 * dq, dq * (np.arange(128) > 0)))
    assert right.findings["q"].tolerance > 0.2
    assert (right.ok, scaled.wrong, cut.undecided) == (True, ["q"], ["q"])


def test_nan_in_the_inputs_blames_no_kernel():
    q = Q.copy()
    q[0, 0, 0, 0] = np.nan
    report = check_results(q, K, V, DOUT, results(q))
    assert (report.ok, report.wrong) == (False, [])


def test_an_allowance_that_overflows_passes_nothing():
    q, k, v, dout = (x.astype(np.float64) for x in (Q, K, V, DOUT))
    assert check_results(q, k, 1e160 * v, dout, {"out": np.zeros(dout.shape)}).undecided == ["out"]


def test_a_result_with_no_input_is_refused():
    with pytest.raises(ValueError, match="the results are dbias"):
        check_results(Q, K, V, DOUT, {"dbias": Q})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("epsilons", [0, 3000])
def test_a_plain_loop_over_many_keys_passes_but_little_more(epsilons, dtype):
    rng = np.random.default_rng(0)
    q, k, v, dout = (rng.normal(size=(length, 8)).astype(dtype) for length in (4, 16384, 16384, 4))
    weights, v = np.exp(q @ k.T * 8**-0.5), v + 1
    out = (weights[..., None] * v).cumsum(axis=1)[:, -1] / weights.cumsum(axis=1)[:, -1:]
    report = check_results(q, k, v, dout, {"out": out * (1 + epsilons * np.finfo(dtype).eps)})
    assert report.ok == (not epsilons)


@pytest.mark.parametrize(("wide", "narrow"), [(np.float64, np.float32), (np.float32, np.float16)])
@pytest.mark.parametrize("factor", [1, 1.02])
def test_a_result_saved_in_a_narrower_dtype(factor, wide, narrow):
    q, k, v, dout = np.random.default_rng(0).normal(size=(4, 20, 8)).astype(wide)
    dv = reference.attention_backward(dout, reference.attention_forward(q, k, v)).dV
    assert check_results(q, k, v, dout, {"dv": (factor * dv).astype(narrow)}).ok == (factor == 1)
