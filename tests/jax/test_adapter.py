import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attngrad

X = np.random.default_rng(0).standard_normal((2, 3, 5, 4)).astype(np.float32)


def dropped(seed, x=None):
    x = jnp.asarray(X) if x is None else x
    return attngrad.attention(x, x, x, dropout=0.5, seed=seed)


@pytest.mark.parametrize("seed", [np.int32(-7), np.uint32(2**31 + 1), np.int8(-3), np.int64(-(2**50))])
def test_a_seed_means_what_it_does_in_numpy_whether_traced_or_not(seed):
    expected = dropped(int(seed), X)
    np.testing.assert_array_equal(dropped(int(seed)), expected)
    with jax.enable_x64(seed.itemsize == 8):
        np.testing.assert_array_equal(jax.jit(dropped)(seed), expected)


def test_random_keys_are_seeds():
    keys = jax.random.split(jax.random.key(0))
    first, second = jax.vmap(dropped)(keys)
    assert (first != second).any()
    np.testing.assert_array_equal(second, dropped(keys[1]))
    np.testing.assert_array_equal(second, dropped(jax.random.key_data(keys[1])))


def test_bad_arguments_are_named():
    x = jnp.asarray(X)
    with pytest.raises(ValueError, match="needs a seed"):
        dropped(None)
    with pytest.raises(ValueError, match="segments holds integers that do not fit int32"):
        attngrad.attention(x, x, x, segments=np.arange(5) * 2**32)
    with pytest.raises(ValueError, match="takes PyTorch tensors"):
        attngrad.attention(x, x, x, backend="triton")
    with pytest.raises(ValueError, match="on the CPU only"):
        jax.jit(attngrad.attention).trace(x, x, x).lower(lowering_platforms=("tpu",))
