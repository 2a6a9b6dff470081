"""Inputs reduced from public bug reports against attention kernels, each held to its own right answer."""

import mmap

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.conformance.cases import Case, Shape
from tests.conformance.judge import assert_accurate
from tests.conformance.route import on_routes

SMALL = Shape(batch=(), heads=2, key_heads=1, queries=19, keys=19)
# A kernel may arrange a few queries differently from many.
few_and_many = pytest.mark.parametrize("queries", [1, 20])


def columns(dtype, *lists):
    """One head of size 1."""
    return [np.array(values, np.float64).astype(dtype).reshape(-1, 1) for values in lists]


def assert_values(result, values):
    tolerance = 4 * float(ml_dtypes.finfo(result.dtype).eps)
    assert_allclose(result.astype(np.float64).squeeze(), np.squeeze(values), rtol=tolerance)


@on_routes()
def test_one_head_worked_by_hand(route, dtype):
    inputs = [[1, 1, 0, 0], [0, 0, 1, 1]], [[1, -1, 0, 0], [0, 0, 1, -1]], [[2, 0], [1, 1]], [[1, 0], [0, 2]]
    results = route(*(np.array(table, dtype) for table in inputs))
    assert_values(results["out"], [[1.5, 0.5], [1.5, 0.5]])
    assert_values(results["dv"], [[0.5, 1], [0.5, 1]])
    assert_values(results["dq"], [[0.125, -0.125, -0.125, 0.125], [-0.25, 0.25, 0.25, -0.25]])
    assert_values(results["dk"], [[0.125, 0.125, -0.25, -0.25], [-0.125, -0.125, 0.25, 0.25]])


@on_routes()
@few_and_many
def test_a_huge_bias_on_every_key_changes_nothing(route, dtype, queries):
    lowest = float(ml_dtypes.finfo(dtype).min)
    for bias in lowest, max(lowest, -1e9):
        results = route(*columns(dtype, [0] * queries, [0, 0], [1, 3]), bias=np.full((queries, 2), bias, dtype))
        assert_values(results["out"], [2] * queries)
        assert_values(results["dv"], [queries / 2] * 2)


@on_routes()
def test_huge_equal_scores_share_the_weight(route, dtype):
    q, k, v = columns(dtype, [1e4], [1e4, 1e4], [1, 3])
    assert_values(route(q, k, v)["dk"], [-float(q[0, 0]) / 2, float(q[0, 0]) / 2])


@on_routes()
@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_hidden_keys_stay_hidden_at_any_scale(route, dtype, scale):
    assert_values(route(*columns(dtype, [1, 1], [1, 1], [1, 3]), causal=True, scale=scale)["out"], [1, 2])


@on_routes("bfloat16", "float16")
@few_and_many
def test_the_row_term_uses_the_unrounded_output(route, dtype, queries):
    results = route(*columns(dtype, [0] * queries, [64, 64], [1, 1 + float(ml_dtypes.finfo(dtype).eps)]))
    assert_values(results["dq"], [0] * queries)


@on_routes()
@pytest.mark.parametrize("queries", [3, 20])
def test_a_nan_in_a_query_spoils_its_row_and_no_other(route, dtype, queries):
    arguments = Case("nan", Shape((), 1, 1, queries, 2, 8, 8)).build(dtype)
    arguments["q"][0, 1, 5] = np.nan
    results = route(**arguments)
    for name in "out", "dq":
        assert_array_equal(np.isnan(results[name][0]), np.tile(np.arange(queries)[:, None] == 1, 8), name)


@on_routes()
def test_nan_in_padding_affects_nothing(route, dtype):
    results = route(*columns(dtype, [1], [1, np.nan], [1, np.nan]), key_mask=np.array([True, False]))
    for name, values in {"out": [1], "dq": [0], "dk": [0, 0], "dv": [1, 0]}.items():
        assert_values(results[name], values)


@on_routes()
@pytest.mark.parametrize("queries", [2, 40])
def test_padding_may_hold_anything(route, dtype, queries):
    arguments = Case("padded", Shape((2,), 2, 1, queries, 70), ("key_mask", "softcap", "full_bias")).build(dtype)
    clean = route(**arguments)
    padding = ~arguments["key_mask"]
    arguments["k"][:, 0][padding] = np.resize([np.nan, np.inf, -np.inf], (padding.sum(), 1))
    arguments["v"][:, 0][padding] = np.resize([np.inf, np.nan], (padding.sum(), 1))
    for name, result in route(**arguments).items():
        assert_array_equal(result.astype(np.float64), clean[name].astype(np.float64), name)
    assert not clean["dk"][:, 0][padding].any()
    assert not clean["dv"][:, 0][padding].any()


@on_routes()
@pytest.mark.parametrize(
    "hide",
    [
        lambda dtype: {"mask": np.arange(19)[:, None] >= 3},
        lambda dtype: {"bias": np.where(np.arange(19)[:, None] >= 3, 0, -np.inf).astype(dtype)},
        lambda dtype: {"causal": True, "q_offset": -3},
        lambda dtype: {"segments": ((np.arange(19) >= 3).astype(np.int32), np.ones(19, np.int32))},
    ],
    ids=["mask", "bias", "causal", "segments"],
)
def test_a_row_that_sees_no_key_gives_zeros(route, dtype, hide):
    arguments = Case("blind", SMALL, ("lse",)).build(dtype) | hide(dtype)
    results = route(**arguments)
    assert not results["out"][:, :3].any()
    assert not results["dq"][:, :3].any()
    assert np.isneginf(results["lse"][:, :3]).all()
    assert_accurate(results, arguments)


@on_routes("float32")
def test_a_hidden_score_has_exactly_no_gradient(route, dtype):
    results = route(**Case("hidden", SMALL, ("causal", "full_bias", "lse")).build(dtype))
    assert not np.triu(results["dbias"], 1).any()


@on_routes("float32", "bfloat16", scores=600**2)
def test_whole_tiles_hidden_before_the_first_visible_key(route, dtype):
    arguments = Case("late", Shape((), 1, 1, 600, 600)).build(dtype) | {"causal": True, "window": (10, 0)}
    assert_accurate(route(**arguments), arguments)


@on_routes()
def test_strides_do_not_change_the_bits(route, dtype):
    arguments = Case("strides", SMALL, ("causal",), ("transposed", "sliced")).build(dtype)
    arguments["dout"] = np.lib.stride_tricks.as_strided(np.ones(1, dtype), arguments["dout"].shape, (0, 0, 0))
    dense = route(**arguments | {name: arguments[name].copy() for name in ("q", "k", "v", "dout")})
    for name, result in route(**arguments).items():
        assert_array_equal(result, dense[name], name)


@on_routes("float16")
@pytest.mark.parametrize("axis", [0, 1], ids=["heads", "rows"])
def test_element_offsets_past_32_bits(route, dtype, axis):
    arguments = Case("far", Shape((), 3, 3, 3, 3, 4, 4)).build(dtype)
    strides = [64, 64, 1]
    strides[axis] = 2**31 + 1024  # so the second lies past 2³¹ and the third past 2³²
    # Only the pages that are touched take memory.
    memory = mmap.mmap(-1, (2**32 + 4096) * dtype.itemsize, mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    for place, name in enumerate(("q", "k", "v", "dout")):
        far = np.ndarray((3, 3, 4), dtype, memory, place * 16, [stride * dtype.itemsize for stride in strides])
        far[...] = arguments[name]
        arguments[name] = far
    assert_accurate(route(**arguments), arguments)


@on_routes("float32", "bfloat16")
@pytest.mark.parametrize(
    "shape", [Shape(batch=(0,)), Shape(queries=0), Shape(keys=0), Shape(queries=0, keys=0)], ids=str
)
def test_empty_axes_give_empty_or_zero_results(route, dtype, shape):
    arguments = Case("empty", shape, ("causal", "full_bias", "dropout", "lse")).build(dtype)
    results = route(**arguments)
    assert_accurate(results, arguments)
    assert np.isneginf(results.pop("lse")).all()
    assert not any(result.any() for result in results.values())


@on_routes("float32")
def test_with_no_keys_the_sink_takes_all_the_weight(route, dtype):
    arguments = Case("only sinks", Shape(keys=0), ("sinks", "lse")).build(dtype)
    assert_accurate(route(**arguments), arguments)


@on_routes("float32")
def test_more_values_than_keys_is_an_error(route, dtype):
    with pytest.raises(ValueError, match="5 keys but v has 6"):
        route(*columns(dtype, [1], range(5), range(6)))


@on_routes()
def test_two_runs_give_the_same_bits_and_leave_the_inputs_alone(route, dtype):
    case = Case("twice", Shape((2,), 2, 1, 70, 70), ("causal", "bias", "sinks", "dropout"))
    arguments = case.build(dtype)
    first, second = route(**arguments), route(**arguments)
    for name in first:
        assert_array_equal(first[name], second[name], name)
    for name, value in case.build(dtype).items():
        assert_array_equal(arguments[name], value, name)
