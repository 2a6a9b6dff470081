import numpy as np
import pytest

from attngrad import nn, reference
from tests.nn.helpers import assert_gradients, central_difference, distance, randomised

F64 = {"dtype": np.float64}
LAYERS = {
    "linear": lambda: nn.Linear(12, 7, **F64),
    "linear with bias": lambda: nn.Linear(12, 7, bias=True, **F64),
    "norm": lambda: nn.LayerNorm(12, **F64),
    "norm with bias": lambda: nn.LayerNorm(12, bias=True, **F64),
    "gelu": lambda: nn.Activation("gelu"),
    "relu": lambda: nn.Activation("relu"),
    "feed-forward": lambda: nn.FeedForward(12, **F64),
    "feed-forward with relu": lambda: nn.FeedForward(12, 17, activation="relu", bias=True, **F64),
    "attention": lambda: nn.MultiHeadAttention(12, 3, **F64),
    "grouped attention": lambda: nn.MultiHeadAttention(12, 6, kv_heads=2, bias=True, causal=True, **F64),
    "block": lambda: nn.Block(12, 3, bias=True, **F64),
}


def inputs(*shape):
    return np.random.default_rng(0).standard_normal(shape or (2, 5, 12))


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_match_finite_differences(name):
    assert_gradients(randomised(LAYERS[name]()), inputs())


@pytest.mark.parametrize("layer", [nn.Dropout(0.3), nn.Block(12, 3, dropout=0.3, **F64)], ids=["alone", "block"])
def test_gradients_under_dropout(layer):
    assert_gradients(randomised(layer), inputs(), seed=4)


def test_embedding_adds_the_gradients_of_a_repeated_id():
    assert_gradients(nn.Embedding(6, 5, **F64), np.array([[0, 3, 3], [5, 3, 0]]))


def test_cross_entropy_leaves_padding_out():
    logits, targets = inputs(), np.array([[1, 11, 0, -100, 4], [-100, 2, 2, 7, 9]])
    chosen = np.take_along_axis(reference.softmax(logits), targets[..., None].clip(0), axis=-1)[targets >= 0]
    assert nn.CrossEntropy().forward(logits, targets) == pytest.approx(-np.log(chosen).mean(), rel=1e-13)
    assert_gradients(nn.CrossEntropy(), logits, targets)


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_attention_with_every_option(attention):
    rng = np.random.default_rng(3)
    learned = {"bias": rng.standard_normal((1, 6, 5, 5)), "sinks": rng.standard_normal(6)}
    fixed = {"window": (2, 1), "softcap": 3.0, "alibi": rng.random(6), "dropout": 0.25, "scale": 0.9}
    layer = randomised(nn.MultiHeadAttention(12, 6, kv_heads=3, attention=attention, **fixed, **F64))
    key_mask = np.array([[1, 1, 1, 1, 1], [1, 0, 0, 0, 0]], bool)
    assert_gradients(layer, inputs(), differentiable=learned, key_mask=key_mask, seed=8, **learned)


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_known_multi_head_values(attention):
    legacy = np.random.RandomState(42)
    x, layer = legacy.randn(2, 4, 8) * 0.5, nn.MultiHeadAttention(8, 2, attention=attention, **F64)
    for name in "Wq", "Wk", "Wv", "Wo":
        layer.params[name][...] = legacy.randn(8, 8) * 0.1
    dout = legacy.randn(2, 4, 8)
    assert np.sum(layer.forward(x) * dout) == pytest.approx(0.02153133859169594, rel=1e-12)
    dx, grads = layer.backward(dout)
    assert list(grads) == ["Wq", "Wk", "Wv", "Wo"]
    for array, gradient in [(x, dx), *((layer.params[name], grads[name]) for name in grads)]:
        units = np.eye(array.size).reshape(-1, *array.shape)
        numeric = [central_difference(lambda: np.sum(layer.forward(x) * dout), array, unit) for unit in units]
        assert np.max(abs(gradient.ravel() - numeric) / np.maximum(abs(gradient.ravel()), np.abs(numeric))) < 1e-6


@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_an_unseeded_pattern_is_the_same_in_both_passes(attention):
    layer, x = randomised(nn.MultiHeadAttention(12, 3, dropout=0.5, attention=attention, **F64)), inputs()
    out = layer.forward(x)
    _, grads = layer.backward(x)
    assert np.sum(grads["Wv"] * layer.params["Wv"]) == pytest.approx(np.sum(out * x))  # out is linear in Wv
    assert not np.allclose(layer.forward(x), out)


@pytest.mark.parametrize("name", LAYERS)
def test_backward_needs_a_forward_pass(name):
    layer = LAYERS[name]()
    message = f"{type(layer).__name__}.backward has no forward pass"
    with pytest.raises(RuntimeError, match=message):
        layer.backward(inputs())
    layer.forward(inputs())
    with layer.evaluating():
        out = layer.forward(inputs())
    assert layer.kept() == {}
    with pytest.raises(RuntimeError, match=message):
        layer.backward(out)


@pytest.mark.parametrize("name", LAYERS)
def test_any_strides_and_batch_axes(name):
    layer, x = randomised(LAYERS[name]()), inputs(12, 5, 3, 2).T
    out = layer.forward(x)
    dx, _ = layer.backward(np.broadcast_to(1.0, out.shape))
    assert distance(layer.forward(x[1, 2].copy()), out[1, 2]) < 1e-13
    assert distance(layer.backward(np.ones(out.shape[2:]))[0], dx[1, 2]) < 1e-12


@pytest.mark.parametrize("name", LAYERS)
def test_an_empty_batch_has_zero_gradients(name):
    layer = LAYERS[name]()
    dx, grads = layer.backward(layer.forward(np.empty((0, 5, 12))))
    assert dx.shape == (0, 5, 12)
    assert not any(gradient.any() for gradient in grads.values())


def test_assigning_a_parameter_writes_in_place():
    block = nn.Block(12, 3)
    array = block.attention.params["Wq"]
    block.params["attention.Wq"] = np.ones((12, 12))
    block.params["attention.Wq"] -= 0.25
    assert (array == 0.75).all()
    block.attention.params = {"Wq": np.eye(12)}
    assert np.trace(array) == array.sum() == 12


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.MultiHeadAttention(10, 3), ValueError, "width 10 is not a multiple of heads, 3"),
        (lambda: nn.MultiHeadAttention(12, 4, kv_heads=3), ValueError, "not a multiple of kv_heads"),
        (lambda: nn.MultiHeadAttention(12, 0), ValueError, "heads is 0"),
        (lambda: nn.MultiHeadAttention(12, 3, casual=True), TypeError, "no option 'casual'"),
        (lambda: nn.MultiHeadAttention(12, 3, attention="flash"), ValueError, "attention is 'flash'"),
        (lambda: nn.MultiHeadAttention(12, 3).forward(inputs(2, 5, 11)), ValueError, r"expected \(..., 12\)"),
        (lambda: nn.MultiHeadAttention(12, 3).forward(inputs(12)), ValueError, r"expected \(..., L, 12\)"),
        (lambda: nn.MultiHeadAttention(12, 3).forward(inputs(5, 12), return_lse=True), TypeError, "'return_lse'"),
        (lambda: nn.MultiHeadAttention(12, 3).forward(np.ma.array(inputs(5, 12))), TypeError, "x is a masked array"),
        (lambda: nn.MultiHeadAttention(12, 3, std=np.nan), ValueError, "std is nan"),
        (lambda: nn.Linear(2, 3, dtype=np.int32), TypeError, "dtype"),
        (lambda: nn.Linear(2, 3).forward([[1, 2]]), TypeError, "x has dtype int"),
        (lambda: nn.Linear(2, 3).params.update({"W": np.ones(3)}), ValueError, r"W has shape \(2, 3\)"),
        (lambda: nn.Dropout(1.0), ValueError, "dropout is 1.0"),
        (lambda: nn.Activation("swish"), ValueError, "activation is 'swish'"),
        (lambda: nn.Embedding(4, 3).forward([1, 4]), ValueError, "ids holds 4"),
        (lambda: nn.Embedding(4, 3).forward([-1]), ValueError, "ids holds -1"),
        (lambda: nn.CrossEntropy().forward(inputs(2, 3), [0, 3]), ValueError, "targets holds 3"),
        (lambda: nn.CrossEntropy().forward(inputs(2, 3), [0]), ValueError, "targets has shape"),
        (lambda: nn.CrossEntropy().forward(inputs(1, 3), [-100]), ValueError, "no target to score"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_gradient_of_the_wrong_shape_is_refused():
    layer = nn.Linear(12, 7)
    layer.forward(inputs())
    with pytest.raises(ValueError, match=r"expected that of the output, \(2, 5, 7\)"):
        layer.backward(inputs(5, 2, 7))
