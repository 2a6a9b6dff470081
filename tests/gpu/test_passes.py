"""What the conformance suite does not reach in the Triton back end, or reaches only with larger cases."""

import ml_dtypes
import numpy as np
import pytest
import torch
import triton

import attngrad
from attngrad import dropout
from attngrad.gpu import launch, passes, tiles
from attngrad.problem import Forward, Problem, Settings
from tests.conformance.cases import Case, Shape
from tests.conformance.interfaces import through_torch
from tests.conformance.judge import assert_accurate
from tests.conformance.route import Route
from tests.gpu.device import DEVICE

route = Route("triton", through_torch("triton", DEVICE))


@pytest.fixture
def small_tiles(monkeypatch):
    """Short sequences then have hidden, masked and clear tiles."""
    monkeypatch.setattr(tiles, "choices", lambda *_: [tiles.Tiles(32, 16, 4, 2)])


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, ("window", "alibi", "sinks", "lse")),
        (np.float32, ("own_offsets", "softcap", "scale")),
        (np.float16, ("padding", "window_ahead", "dropout")),
        (ml_dtypes.bfloat16, ("segments", "q_offset", "softcap")),
        (np.float32, ("scattered_segments", "block_mask", "key_mask")),
    ],
)
def test_options_across_many_tiles(dtype, options):
    arguments = Case(str(options), Shape((), 2, 1, 55, 75), options).build(dtype)
    assert_accurate(route(**arguments), arguments)


@pytest.mark.parametrize("shape", [(2, 1, 2, 5, 7), (1, 2, 1, 5, 7), (2, 1, 1, 1, 7), (1, 2, 2, 5, 1), (1, 1, 2, 1, 1)])
def test_a_broadcast_bias_collects_its_gradient(shape):
    arguments = Case("bias", Shape((2, 2), 2, 1, 5, 7), ("causal", "sinks", "lse")).build(np.float32)
    arguments["bias"] = np.random.default_rng(0).standard_normal(shape)
    assert_accurate(route(**arguments), arguments)


TOKENS = np.arange(96)
MIDDLE = (TOKENS >= 32) & (TOKENS < 64)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(
    ("options", "spoiled", "clean"),
    [
        ({"window": (3, 3)}, TOKENS < 16, TOKENS >= 64),
        ({"window": (3, 3), "q_offset": np.zeros(96, np.int64)}, TOKENS >= 80, TOKENS < 32),
        ({"segments": TOKENS // 32}, ~MIDDLE, MIDDLE),
        ({"mask": MIDDLE[:, None] == MIDDLE}, MIDDLE, ~MIDDLE),
    ],
    ids=["window", "offsets", "segments", "mask with a hole"],
)
def test_hidden_tiles_are_never_read(options, spoiled, clean):
    # A tile that was masked rather than skipped would add 0 · NaN to the clean tokens' results.
    arguments = Case("skipped", Shape((), 1, 1, 96, 96)).build(np.float32) | options
    arguments["v"][:, spoiled] = arguments["dout"][:, spoiled] = np.nan
    for name, result in route(**arguments).items():
        assert np.isfinite(result[:, clean]).all(), name


@pytest.mark.parametrize(
    "hide",
    [
        {"key_mask": np.arange(9) >= 3, "causal": True},
        {"q_offset": -3, "causal": True},
        {"bias": np.where(np.arange(9)[:, None] < 3, -np.inf, np.zeros((9, 9)))},
    ],
    ids=["padding", "window", "bias"],
)
def test_a_query_that_sees_nothing_may_hold_anything(hide):
    arguments = Case("blind", Shape((), 1, 1, 9, 9), ("softcap",)).build(np.float32) | hide
    clean = route(**arguments)
    arguments["q"][:, :3] = 1 if "bias" in hide else np.nan  # NaN - inf would be NaN, and hide nothing
    arguments["dout"][:, :3] = np.nan
    for name, result in route(**arguments).items():
        np.testing.assert_array_equal(result, clean[name], name)


@pytest.mark.parametrize(
    "options",
    [
        {"window": (2**31, 2**31), "q_offset": -(2**30)},
        {"window": (2**30 - 2, None), "q_offset": 2**30},
        {"softcap": 1e300},
        {"softcap": 1e-300},
        {"bias": np.full((1, 6), np.finfo(np.float64).min), "scale": 0.0},
        {"segments": (np.array([0, 255, 0, 255], np.uint8), np.array([0, -1, 0, -1, 0, 0], np.int8))},
    ],
    ids=["far window", "far offset", "huge cap", "tiny cap", "float64's lowest", "mixed ids"],
)
def test_numbers_at_the_edge_of_32_bits(options):
    arguments = Case("edges", Shape((), 1, 1, 4, 6)).build(np.float32) | options
    exact = Route("reference", through_torch("reference"))(**arguments)
    for name, result in route(**arguments).items():
        np.testing.assert_allclose(result, exact[name], atol=1e-5, err_msg=name)


def test_both_passes_round_a_score_alike():
    # A lone key's weight is exactly 1 only if the backward pass meets the same score again.
    arguments = Case("alike", Shape((), 4, 4, 1, 1, 48, 3)).build(np.float32)
    np.testing.assert_array_equal(route(**arguments)["dv"], arguments["dout"])


def test_lazily_negated_and_lazily_zero_tensors():
    x = torch.randn(2, 3, 4, device=DEVICE, requires_grad=True)
    out = attngrad.attention(x, x, torch._neg_view(x), backend="triton")
    assert torch.equal(out, attngrad.attention(x, x, -x, backend="triton"))
    (gradient,) = torch.autograd.grad(out.sgn().sum(), x)  # sgn's gradient is a zero tensor with no memory
    assert torch.equal(gradient, torch.zeros_like(x))


def test_dropout_follows_mapped_seeds_and_the_starts_of_shards():
    # With equal scores and an identity matrix for v, the output is the dropped weights themselves.
    q, k, v = torch.zeros(2, 3, 1, 5, 4), torch.zeros(2, 3, 1, 7, 4), torch.eye(7).expand(2, 3, 1, 7, 7)
    settings, seed = Settings(1.0, dropout=0.4, query_start=2**31 + 5, key_start=11), torch.tensor([3, -8])
    out, statistics = (torch.empty(2, 3, 1, 5, last, device=DEVICE) for last in (7, 2))
    problem = Problem(settings, *(x.to(DEVICE) for x in (q, k, v)), seed=seed.to(DEVICE))
    passes.forward(problem, Forward(out, None, statistics, None))
    np.testing.assert_array_equal(out.cpu() != 0, dropout.kept(problem._replace(seed=seed)))


@pytest.mark.filterwarnings("ignore:attngrad has no GPU kernel")
@pytest.mark.parametrize(("dtype", "head_size"), [(np.float64, 5), (np.float32, 257), (ml_dtypes.bfloat16, 513)])
def test_unserved_calls_still_get_the_right_answer(dtype, head_size, monkeypatch):
    load = attngrad.backends.load  # the reference stands in for the CPU kernel, which is slow to compile
    monkeypatch.setattr(attngrad.backends, "load", lambda name: load("reference" if name == "cpu" else name))
    options = ("causal", "bias", "sinks", "key_mask", "dropout", "lse")
    arguments = Case("host", Shape((2,), 2, 1, 5, 7, head_size, 3), options).build(dtype)
    assert_accurate(route(**arguments), arguments)


def test_tiles_shrink_until_they_fit_in_shared_memory(monkeypatch):
    start, room = launch._start, 1

    def start_if_it_fits(*arguments, num_stages, **options):
        if num_stages > room:
            raise triton.OutOfResources(num_stages, room, "shared memory")
        return start(*arguments, num_stages=num_stages, **options)

    monkeypatch.setattr(launch, "_start", start_if_it_fits)
    arguments = Case("shrunk", Shape((), 1, 1, 5, 7)).build(np.float16)
    assert_accurate(route(**arguments), arguments)
    room = 0
    with pytest.raises(triton.OutOfResources):
        route(**arguments)


def test_cpu_tensors_need_the_interpreter(monkeypatch):
    monkeypatch.setattr(passes, "INTERPRETED", False)
    q = torch.zeros(3, 4)
    with pytest.raises(ValueError, match=r"takes CUDA tensors, but q is on cpu.*TRITON_INTERPRET=1"):
        attngrad.attention(q, q, q, backend="triton")
