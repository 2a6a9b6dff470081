import numpy as np

from attngrad import nn

SMALL = {"vocab": 11, "length": 9, "layers": 2, "heads": 2, "width": 12}


def randomised(layer, std=0.4):
    """Peaked weights, gains away from 1 and bias terms away from 0, so that no term of a gradient can hide."""
    rng = np.random.default_rng(5)
    layer.params.update({name: std * rng.standard_normal(array.shape) for name, array in layer.params.items()})
    return layer


def small_gpt(dtype=np.float64, **settings):
    return randomised(nn.GPT(nn.GPTConfig(**SMALL | settings), dtype=dtype))


def batch(size=3, length=7):
    return np.random.default_rng(1).integers(SMALL["vocab"], size=(2, size, length))


def distance(result, expected):
    result, expected = (np.asarray(x).astype(np.float64) for x in (result, expected))
    assert result.shape == expected.shape
    return np.linalg.norm((result - expected).ravel()) / max(np.linalg.norm(expected.ravel()), 1e-30)


def central_difference(objective, array, direction, step=1e-5):
    original, values = array.copy(), []
    for sign in 1, -1:
        array[...] = original + sign * step * direction
        values.append(objective())
    array[...] = original
    return (values[0] - values[1]) / (2 * step)


def assert_gradients(layer, x, *arguments, differentiable=None, **options):
    """Each gradient against central differences along random directions, under a random upstream gradient."""
    rng = np.random.default_rng(2)
    dout = rng.standard_normal(np.shape(layer.forward(x, *arguments, **options)))
    dx, grads = layer.backward(dout)
    arrays = {**layer.params, **(differentiable or {})}
    assert grads.keys() == arrays.keys()
    if dx is not None:
        arrays["x"], grads["x"] = x, dx
    for name, array in arrays.items():
        assert grads[name].shape == array.shape, name
        for direction in rng.standard_normal((2, *array.shape)):
            numeric = central_difference(
                lambda: np.sum(layer.forward(x, *arguments, **options) * dout), array, direction
            )
            np.testing.assert_allclose(np.sum(grads[name] * direction), numeric, rtol=1e-6, atol=1e-8, err_msg=name)
