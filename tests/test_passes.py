"""The tangent and curvature passes of each back end, against the reference, on the conformance suite's cases."""

import sys

import ml_dtypes
import numpy as np
import pytest
import torch

from attngrad import backends
from attngrad.arguments import NUMPY, prepare
from attngrad.blockwise import blocks
from attngrad.layout import NUMPY_ALLOCATOR
from attngrad.passes import CURVATURE, FORWARD, TANGENT, Call, split
from attngrad.torch import passes
from tests.conformance.cases import LAYOUTS, OPTIONS, Case, Shape, generator, pick, random_case
from tests.conformance.interfaces import as_tensor

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CASES = [
    *(Case(option, options=(option,)) for option in OPTIONS),
    *map(random_case, range(1000, 1020)),
    Case("everything", Shape((), 2, 1, 150, 290), ("window", "softcap", "bias", "alibi", "sinks", "dropout", "lse")),
    Case("one long head", Shape((), 1, 1, 700, 700, 16, 16), ("causal", "bias", "sinks")),
    *(Case(f"no {axis}", Shape()._replace(**{axis: 0}), ("sinks", "bias")) for axis in ("queries", "keys")),
    Case("no batch", Shape(batch=(0,)), ("sinks", "dropout")),
]


def run(backend, step, call, arrays):
    if backend == "blockwise":
        tensors = [None if x is None else as_tensor(x, DEVICE) for x in arrays]
        results = passes.run(step, call._replace(backend="triton"), tensors)
        return [None if x is None else passes.as_numpy(x.cpu()) for x in results]
    problem, inputs = split(call, arrays)
    results = step.empty(call, problem, NUMPY_ALLOCATOR)
    step.fill(backend, problem, inputs, results)
    return results


def higher_results(backend, direction, q, k, v, dout, dlse=None, **options):
    problem = prepare(NUMPY, q, k, v, **options)
    call = Call("cpu", problem.settings, True, True, True)
    out, wide_out, statistics, _ = run("cpu", FORWARD, call, problem[1:])
    point = *problem[1:], out if wide_out is None else wide_out, statistics
    tout, tlse = run(backend, TANGENT, call, (*point, *direction[:5]))
    results = run(backend, CURVATURE, call, (*point, dout, dlse, *direction))
    named = dict(zip(CURVATURE.outputs, results, strict=True)) | {"tangent": tout, "tangent of lse": tlse}
    return {name: result for name, result in named.items() if result is not None}


def random_direction(case, q, k, v, dout, dlse=None, **options):
    """In cases with several layouts, some inputs stay still."""
    rng = generator(f"direction {case.name}")
    return [
        None
        if x is None or (len(case.layouts) > 1 and rng.random() < 0.3)
        else LAYOUTS[pick(rng, *case.layouts)](rng.standard_normal(x.shape).astype(x.dtype), rng)
        for x in (*prepare(NUMPY, q, k, v, **options)[1:6], dout, dlse)
    ]


def assert_follows_the_reference(backend, direction, arguments):
    results, expected = (higher_results(name, direction, **arguments) for name in (backend, "reference"))
    assert results.keys() == expected.keys()
    # Rounding errors grow with the terms that are summed, and these are about 1 even where the sum cancels.
    floor = np.sqrt(arguments["q"].size + arguments["dout"].size)
    for name, result in results.items():
        exact = expected[name].astype(np.float64)
        storage = max(float(ml_dtypes.finfo(x.dtype).eps) for x in (result, arguments["q"]))
        summation = 20 * np.finfo(np.float64 if arguments["q"].itemsize == 8 else np.float32).eps
        error = np.linalg.norm((result.astype(np.float64) - exact).ravel())
        assert error <= (storage + summation) * (np.linalg.norm(exact.ravel()) + floor), name


@pytest.fixture(params=["cpu", "blockwise"])
def backend(request, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_SCORES", 30_000)
    return request.param


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_results_are_those_of_the_reference(case, backend):
    dtype = pick(generator(case.name), np.float64, np.float32, np.float32, ml_dtypes.bfloat16, np.float16)
    arguments = case.build(dtype)
    assert_follows_the_reference(backend, random_direction(case, **arguments), arguments)


def test_padding_and_rows_that_see_nothing_may_hold_nan(backend):
    case = Case("nan", options=("softcap", "dropout", "lse"))
    arguments = case.build(np.float32) | {"causal": True, "q_offset": -3, "key_mask": np.arange(83) % 5 != 2}
    direction = random_direction(case, **arguments)
    for array in arguments["k"], arguments["v"], direction[1], direction[2]:
        array[..., 2::5, :] = np.nan
    for array in arguments["q"], arguments["dout"], direction[0], direction[5]:
        array[..., :3, :] = np.nan
    assert_follows_the_reference(backend, direction, arguments)


def test_a_huge_bias_on_every_key_changes_no_weight(backend):
    case = Case("huge", Shape(queries=5, keys=2))
    arguments = case.build(np.float32) | {"q": np.zeros((2, 6, 5, 12), np.float32)}
    direction = random_direction(case, **arguments)
    plain = higher_results(backend, direction, **arguments)
    biased = higher_results(backend, direction, **arguments, bias=np.full((5, 2), np.finfo(np.float32).min))
    for name, result in plain.items():
        np.testing.assert_allclose(biased[name], result, rtol=1e-5, atol=1e-6, err_msg=name)


def test_threads_change_no_bits():
    case = Case("threads", Shape((2,), 2, 1, 400, 400, 16, 16), ("causal", "bias", "sinks", "dropout"))
    arguments, threads, results = case.build(np.float32), torch.get_num_threads(), []
    try:
        for count in 1, 3:
            torch.set_num_threads(count)
            results.append(higher_results("cpu", random_direction(case, **arguments), **arguments))
    finally:
        torch.set_num_threads(threads)
    np.testing.assert_equal(*results)


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ModuleNotFoundError, match="pip install triton"):
        backends.load.__wrapped__("triton")
