"""The compiled arithmetic against NumPy in float64, at sizes on both sides of each tile's and task's edge."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from attngrad import reference
from attngrad.nn import ops
from attngrad.nn.ops import product, rows
from tests.nn.helpers import distance

DTYPES = ["float64", "float32", "bfloat16", "float16"]
SHAPES = [(1, 1), (3, 7), (70, 64), (301, 131), (9, 2100)]


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    use_threads(monkeypatch, 3)


def use_threads(monkeypatch, count):
    for module in product, rows:
        monkeypatch.setattr(module, "thread_count", lambda: count)


def draw(dtype, *shapes):
    """Read-only arrays, and their exact values."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    for array in arrays:
        array.flags.writeable = False
    return arrays, [array.astype(np.float64) for array in arrays]


def assert_rounded(result, exact, dtype):
    """Half precision is rounded once. The wide dtypes also carry the rounding of their sums."""
    assert result.dtype == dtype
    assert distance(result, exact) <= float(ml_dtypes.finfo(dtype).eps) * (0.5 if result.itemsize == 2 else 8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1), (5, 3, 7), (64, 32, 48), (37, 531, 81), (801, 9, 40), (1024, 17, 16), (24, 130, 1601)]
)
def test_matmul_in_every_layout(dtype, sizes):
    m, k, n = sizes
    (*factors, row), (A, B, C, D, ROW) = draw(dtype, (m, k), (k, n), (m, k), (k, n), n)
    for orders in "CCCC", "CFCF", "FCFC", "FFFF", "CFFC":
        a, b, c, d = (factor.copy(order) for factor, order in zip(factors, orders, strict=True))
        first, second = ops.matmuls([(a, b), (c, d)], [None, row])
        assert_rounded(first, A @ B, dtype)
        assert_rounded(second, C @ D + ROW, dtype)
        assert_rounded(ops.sum_of_matmuls([(a, b), (c, d)]), A @ B + C @ D, dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_nan_stays_in_its_row_and_column(dtype):
    for a_order, b_order in itertools.product("CF", repeat=2):
        a, b = np.ones((21, 515), dtype, a_order), np.ones((515, 70), dtype, b_order)
        a[2], b[:, 3] = np.nan, np.nan
        assert np.isnan(ops.matmul(a, b)).sum() == 21 + 70 - 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_sums_and_activations(dtype, shape):
    (x, y), (X, Y) = draw(dtype, shape, shape)
    assert_rounded(ops.add(x, y), X + Y, dtype)
    assert_rounded(ops.column_sums(x), X.sum(axis=0), dtype)
    assert ops.sum_of_squares([x, x[:0], y[0], y]) == pytest.approx(np.sum(X * X + Y * Y) + Y[0] @ Y[0], rel=1e-6)
    ids = np.arange(len(x)) % 3
    assert_rounded(ops.sum_by_id(x, ids, 4), (ids == np.arange(4)[:, None]) @ X, dtype)

    def gelu(z):
        return z / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)))

    assert_rounded(ops.activate(x, "gelu"), gelu(X), dtype)
    assert_rounded(ops.activate_backward(y, x, "gelu"), Y * gelu(X + 1e-20j).imag / 1e-20, dtype)
    assert_rounded(ops.activate(x, "relu"), np.maximum(X, 0), dtype)
    assert_rounded(ops.activate_backward(y, x, "relu"), Y * (X > 0), dtype)


@pytest.mark.parametrize("kind", ["gelu", "relu"])
def test_activations_far_from_zero(kind):
    x = np.array([-1e15, -100, 100, 1e15, np.nan], np.float32)
    np.testing.assert_array_equal(ops.activate(x, kind), np.maximum(x, 0))
    assert ops.activate_backward(np.ones_like(x), x, kind)[:4].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_layer_norm(dtype, shape):
    (x, dout, gain, bias), (X, DOUT, GAIN, BIAS) = draw(dtype, shape, shape, shape[1], shape[1])
    scale = 1 / np.sqrt(X.var(axis=1, keepdims=True) + 1e-5)
    z, dz = (X - X.mean(axis=1, keepdims=True)) * scale, DOUT * GAIN
    assert_rounded(ops.layer_norm(x, gain, bias, 1e-5), z * GAIN + BIAS, dtype)
    dx, dgain = ops.layer_norm_backward(dout, x, gain, 1e-5)
    exact = scale * (dz - dz.mean(1, keepdims=True) - z * (dz * z).mean(1, keepdims=True))
    assert_rounded(dx, exact, dtype)
    assert_rounded(ops.layer_norm_backward(dout, x, gain, 1e-5, plus=x)[0], exact + X, dtype)
    assert_rounded(dgain, (DOUT * z).sum(axis=0), dtype)


def test_layer_norm_keeps_a_small_variance_beside_a_large_mean():
    x = np.float32([10_001, 9_999] * 5)
    assert ops.layer_norm(x, np.ones_like(x), None, 0.0).tolist() == [1, -1] * 5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
def test_cross_entropy(dtype, shape):
    (logits,), (LOGITS,) = draw(dtype, shape)
    targets = np.random.default_rng(1).integers(shape[1], size=shape[0])
    chosen, p = targets[:, None] == np.arange(shape[1]), reference.softmax(LOGITS)
    np.testing.assert_allclose(ops.cross_entropy(logits, targets), -np.log(p[chosen]), rtol=1e-6)
    assert_rounded(ops.cross_entropy_backward(0.5, logits, targets), 0.5 * (p - chosen), dtype)


def test_cross_entropy_on_extreme_logits():
    logits = np.float32([[-1e30, -1e30, -np.inf], [1e4, 0, 0], [0, np.nan, 0], [np.nan] * 3])
    targets = np.array([0, 1, 0, -100])
    np.testing.assert_allclose(ops.cross_entropy(logits, targets), [np.log(2), 1e4, np.nan, 0])
    expected = [[-0.5, 0.5, 0], [1, -1, 0], [np.nan] * 3, [0, 0, 0]]
    np.testing.assert_array_equal(ops.cross_entropy_backward(1.0, logits, targets), expected)


def test_dropout_is_fair_and_the_same_in_every_dtype():
    first, *others = (ops.dropout(np.ones((500, 1024), dtype), 0.75, 7).astype(float) for dtype in DTYPES)
    assert all(np.array_equal(first, other) for other in others)
    assert np.unique(first).tolist() == [0, 4]
    kept = first > 0
    assert kept.mean() == pytest.approx(0.25, abs=0.003)
    for partner in np.roll(kept, 1, 0), np.roll(kept, 1, 1), ops.dropout(np.ones(kept.shape), 0.75, 8) > 0:
        assert (kept & partner).mean() == pytest.approx(0.25**2, abs=0.002)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_bit_depends_on_the_number_of_threads(monkeypatch, dtype):
    (x, y, gain), _ = draw(dtype, (700, 200), (700, 200), 200)

    def results():
        products = ops.matmul(x.T, y), ops.matmul(x, y.T)
        return *products, *ops.layer_norm_backward(y, x, gain, 1e-5), ops.dropout(x, 0.5, 1), ops.sum_of_squares([x])

    expected = results()
    use_threads(monkeypatch, 1)
    np.testing.assert_equal(results(), expected)
