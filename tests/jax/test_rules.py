"""JAX's transformations, against finite differences and against loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import attngrad

OPTIONS = {
    "window": (1, 2),
    "q_offset": 1,
    "softcap": 0.7,
    "alibi": np.array([0.5, 0.1, 0.2, 0.0]),
    "key_mask": np.array([True, False, True, True, True]),
    "dropout": 0.3,
    "seed": 2**40 + 5,
}


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64(True):
        yield


def inputs(seed=0, batch=(), dtype=np.float64):
    rng = np.random.default_rng(seed)
    shapes = (4, 3, 2), (2, 5, 2), (2, 5, 3), (3, 5), (4,)
    return tuple(rng.standard_normal((*batch, *shape)).astype(dtype) for shape in shapes)


@jax.jit
def attend(x):
    q, k, v, bias, sinks = x
    return attngrad.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **OPTIONS)


@jax.jit
def loss(x):
    out, lse = attend(x)
    return jnp.sin(out).sum() + jnp.cos(lse).sum()


gradient = jax.jit(jax.grad(loss))


def central_difference(function, point, direction, step=1e-6):
    ahead, behind = (function(jax.tree.map(lambda x, u, h=h: x + h * u, point, direction)) for h in (step, -step))
    return jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / (2 * step), ahead, behind)


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


def assert_close(actual, expected, tolerance=1e-7):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, tolerance, tolerance), tuple(actual), tuple(expected))


def test_forward_and_reverse_mode():
    point, direction = inputs(), inputs(1)
    assert_close(jax.jvp(attend, (point,), (direction,))[1], central_difference(attend, point, direction))
    assert_close([dot(jax.device_get(gradient(point)), direction)], [central_difference(loss, point, direction)])
    assert_close(jax.jit(jax.grad(jax.checkpoint(loss)))(point), gradient(point), 1e-12)


def test_it_runs_with_jit_disabled():
    qkv = inputs()[:3]
    with jax.disable_jit():
        np.testing.assert_array_equal(attngrad.attention(*jax.device_put(qkv)), attngrad.attention(*qkv))


HESSIAN_PRODUCTS = {
    "forward over reverse": lambda x, u: jax.jvp(gradient, (x,), (u,))[1],
    "reverse over forward": lambda x, u: jax.grad(lambda x: jax.jvp(loss, (x,), (u,))[1])(x),
    "reverse over reverse": lambda x, u: jax.grad(lambda x: dot(gradient(x), u))(x),
    "linear in the direction": lambda x, u: jax.grad(lambda w: dot(jax.jvp(gradient, (x,), (w,))[1], u))(x),
}


@pytest.mark.parametrize("route", HESSIAN_PRODUCTS)
def test_hessian_vector_products(route):
    point, direction = inputs(), inputs(1)
    assert_close(jax.jit(HESSIAN_PRODUCTS[route])(point, direction), central_difference(gradient, point, direction))


def test_a_second_derivative_in_half_precision():
    narrow = jax.jit(HESSIAN_PRODUCTS["reverse over reverse"])(*(inputs(seed, dtype=jnp.bfloat16) for seed in (0, 1)))
    for actual, exact in zip(jax.device_get(narrow), central_difference(gradient, inputs(), inputs(1)), strict=True):
        assert np.linalg.norm(actual - exact) < 8 * 2**-7 * np.linalg.norm(exact)


def test_a_gradient_through_a_jvp_or_a_vjp_reaches_its_vector():
    point, direction = inputs(), inputs(1)
    upstream, moved = jax.jvp(attend, (point,), (direction,))
    pull_back = jax.vjp(attend, point)[1]
    assert_close(jax.jit(jax.grad(lambda w: dot(pull_back(w)[0], direction)))(upstream), moved)
    through_jvp = jax.jit(jax.grad(lambda u: dot(jax.jvp(attend, (point,), (u,))[1], upstream)))
    assert_close(through_jvp(direction), pull_back(upstream)[0])


def test_unsupported_derivatives_raise():
    point = inputs()
    with pytest.raises(NotImplementedError, match="forward-mode derivative of a forward-mode"):
        jax.jit(jax.jacfwd(jax.jacfwd(loss)))(point)
    for route in "forward over reverse", "reverse over forward", "reverse over reverse":
        with pytest.raises(NotImplementedError, match="no third"):
            jax.eval_shape(jax.jacrev(HESSIAN_PRODUCTS[route]), point, point)
    with pytest.raises(ValueError, match="alibi"):
        jax.jacrev(lambda slopes: attngrad.attention(*jax.device_put(point[:3]), alibi=slopes, q_offset=0))(point[4])


@pytest.mark.parametrize("axes", [(0, None, None, None, None), (None, 2, None, 1, 0)])
def test_vmap_equals_a_loop_inside_and_outside_grad(axes):
    many = inputs(batch=(6,))
    mapped = tuple(x[0] if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(many, axes, strict=True))
    entries = [tuple(x[0 if axis is None else i] for x, axis in zip(many, axes, strict=True)) for i in range(6)]
    looped = [np.stack(grads) for grads in zip(*map(gradient, entries), strict=True)]
    assert_close(jax.vmap(gradient, (axes,))(mapped), looped, 1e-12)
    summed = [x.sum(0) if axis is None else np.moveaxis(x, 0, axis) for x, axis in zip(looped, axes, strict=True)]
    assert_close(jax.jit(jax.grad(lambda x: jax.vmap(loss, (axes,))(x).sum()))(mapped), summed, 1e-12)


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_gradients_on_a_mesh(kind):
    point, specs = inputs(), (jax.P("heads"), jax.P(), jax.P(), jax.P(), jax.P())
    mesh = jax.make_mesh((1,), ("heads",), axis_types=(kind,))
    expected = gradient(point)
    on_shards = jax.shard_map(lambda x: jax.lax.psum(loss(x), "heads"), mesh=mesh, in_specs=(specs,), out_specs=jax.P())
    with jax.set_mesh(mesh):
        placed = jax.device_put(point, specs)
        function = loss if kind is jax.sharding.AxisType.Explicit else on_shards
        assert_close(jax.jit(jax.grad(function))(placed), expected, 1e-12)


def test_hessians_by_nested_maps():
    point, direction = inputs(), inputs(1)
    expected = central_difference(gradient, point, direction)
    for hessian in jax.hessian(loss), jax.jacrev(jax.jacfwd(loss)):
        rows = jax.tree.map(np.asarray, jax.jit(hessian)(point))
        products = [sum(np.tensordot(h, u, u.ndim) for h, u in zip(row, direction, strict=True)) for row in rows]
        assert_close(products, expected)
