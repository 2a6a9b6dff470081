"""PyTorch's derivative rules and vmap, against finite differences and against loops."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional, gradcheck, gradgradcheck

import attngrad

MIXTURES = {
    "plain": {},
    "causal dropout": {"causal": True, "q_offset": -1, "dropout": 0.3, "seed": 5},
    "window softcap": {"window": (1, 2), "q_offset": 1, "softcap": 0.7, "alibi": [0.5, 0.1, 0.2, 0.0]},
    "masks": {
        "key_mask": torch.tensor([True, False, True, True, True]),
        "segments": (torch.tensor([0, 1, 2]), torch.tensor([0, 0, 1, 1, 1])),
        "mask": torch.arange(15).reshape(3, 5) != 8,
        "scale": -1.5,
    },
}
EVERYTHING = MIXTURES["window softcap"] | {"dropout": 0.3, "seed": 5, "key_mask": MIXTURES["masks"]["key_mask"]}


def inputs(seed=0, batch=(), dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    shapes = (4, 3, 2), (2, 5, 2), (2, 5, 3), (3, 5), (4,)
    return tuple(torch.randn(*batch, *shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes)


def leaves(seed=0):
    return tuple(x.requires_grad_() for x in inputs(seed))


def attend(q, k, v, bias=None, sinks=None, options=EVERYTHING):
    out, lse = attngrad.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)
    return out, lse.clamp(min=-1e3)  # -inf has no finite differences


def loss(*tensors):
    out, lse = attend(*tensors)
    return out.sin().sum() + lse.cos().sum()


gradient = func.grad(loss, argnums=(0, 1, 2, 3, 4))


def central_difference(function, point, direction, step=1e-6):
    ahead, behind = (function(*(x + sign * u for x, u in zip(point, direction, strict=True))) for sign in (step, -step))
    return tuple((a - b) / (2 * step) for a, b in zip(ahead, behind, strict=True))


def assert_close(actual, expected, tolerance=1e-7):
    torch.testing.assert_close(tuple(actual), tuple(expected), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("count", [3, 5])
@pytest.mark.parametrize("mixture", MIXTURES)
def test_gradcheck_and_gradgradcheck(mixture, count):
    def function(*tensors):
        return attend(*tensors, options=MIXTURES[mixture])

    torch.manual_seed(0)
    tensors = leaves()[:count]
    assert gradcheck(function, tensors, check_forward_ad=True, check_batched_grad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, check_batched_grad=True, fast_mode=True)


def test_forward_mode_through_both_interfaces_and_without_grad_mode():
    point, direction = inputs(), inputs(1)
    expected = central_difference(attend, point, direction)
    assert_close(func.jvp(attend, point, direction)[1], expected)
    assert_close(func.linearize(attend, *point)[1](*direction), expected)
    with torch.no_grad(), forward_ad.dual_level():
        results = attend(*map(forward_ad.make_dual, point, direction))
        assert_close([forward_ad.unpack_dual(x).tangent for x in results], expected)


@pytest.mark.parametrize("moving", range(5))
def test_one_input_alone_moves(moving):
    point, direction = inputs(), [u if index == moving else 0 * u for index, u in enumerate(inputs(1))]
    for function in attend, gradient:

        def of_one(x, function=function):
            return function(*point[:moving], x, *point[moving + 1 :])

        actual = func.jvp(of_one, (point[moving],), (direction[moving],))[1]
        assert_close(actual, central_difference(function, point, direction))


def dot(first, second):
    return sum((a * b).sum() for a, b in zip(first, second, strict=True))


HESSIAN_PRODUCTS = {
    "forward over reverse": lambda x, u: func.jvp(gradient, x, u)[1],
    "reverse over forward": lambda x, u: func.grad(lambda x: func.jvp(loss, x, u)[1])(x),
    "reverse over reverse": lambda x, u: func.grad(lambda x: dot(gradient(*x), u))(x),
    "functional.vhp": lambda x, u: functional.vhp(loss, x, u)[1],
    "functional.hvp": lambda x, u: functional.hvp(loss, x, u)[1],
    "linear in the direction": lambda x, u: func.jvp(lambda *w: func.jvp(gradient, x, w)[1], inputs(2), u)[1],
}


@pytest.mark.parametrize("route", HESSIAN_PRODUCTS)
def test_hessian_vector_products(route):
    point, direction = inputs(), inputs(1)
    assert_close(HESSIAN_PRODUCTS[route](point, direction), central_difference(gradient, point, direction))


def test_a_gradient_through_a_jvp_reaches_the_point_and_the_direction():
    def with_func(*tensors):
        return func.jvp(attend, tensors[:5], tensors[5:])[1]

    def with_duals(*tensors):
        with forward_ad.dual_level():
            results = attend(*map(forward_ad.make_dual, tensors[:5], tensors[5:]))
            return tuple(forward_ad.unpack_dual(x).tangent for x in results)

    torch.manual_seed(0)
    for function in with_func, with_duals:
        assert gradcheck(function, leaves() + leaves(1), fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_narrow_dtypes_follow_float64(dtype):
    point, direction = inputs(dtype=dtype), inputs(1, dtype=dtype)
    exact_point, exact_direction = (tuple(x.double() for x in group) for group in (point, direction))
    for route in (lambda x, u: func.jvp(attend, x, u)[1], *HESSIAN_PRODUCTS.values()):
        actual, expected = (
            torch.cat([part.flatten() for part in route(x, u)])
            for x, u in ((point, direction), (exact_point, exact_direction))
        )
        assert (actual - expected).norm() <= 8 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    "outer", [lambda f, x: func.jvp(f, (x,), (x,)), lambda f, x: func.grad(lambda x: f(x).square().sum())(x)]
)
@pytest.mark.parametrize("route", ["forward over reverse", "reverse over forward", "reverse over reverse"])
def test_a_third_derivative_raises(route, outer):
    q, *rest = inputs()
    with pytest.raises(NotImplementedError, match="attngrad has"):
        outer(lambda q: HESSIAN_PRODUCTS[route]((q, *rest), inputs(1))[0], q)


def test_other_unsupported_derivatives_raise():
    q, k, v, _, slopes = leaves()
    with pytest.raises(NotImplementedError, match="forward-mode derivative of a forward-mode"):
        func.jacfwd(func.jacfwd(lambda q: loss(q, k, v)))(q)
    with pytest.raises(ValueError, match="alibi"):
        func.jacfwd(lambda slopes: attngrad.attention(q, k, v, alibi=slopes, q_offset=0))(slopes.detach())
    with pytest.raises(ValueError, match="alibi"):
        func.vmap(lambda slopes: attngrad.attention(q, k, v, alibi=slopes, q_offset=0))(slopes[None]).sum().backward()
    (first,) = torch.autograd.grad(loss(q, k, v), q, create_graph=True)
    (second,) = torch.autograd.grad(first.square().sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third"):
        second.sum().backward()


@pytest.mark.parametrize("axes", [(0, 0, 0, 0, 0), (0, None, None, None, None), (None, 2, None, 1, 0)])
def test_vmap_equals_a_loop(axes):
    many = inputs(batch=(6,))
    mapped = [x[0] if axis is None else x.movedim(0, axis) for x, axis in zip(many, axes, strict=True)]
    entries = [[x[0 if axis is None else index] for x, axis in zip(many, axes, strict=True)] for index in range(6)]
    direction = inputs(1)
    for function in attend, gradient, lambda *x: func.jvp(gradient, x, direction)[1]:
        looped = map(torch.stack, zip(*(function(*entry) for entry in entries), strict=True))
        assert_close(func.vmap(function, axes)(*mapped), looped, 1e-12)


def test_a_gradient_of_a_vmap_sums_over_shared_inputs():
    torch.manual_seed(0)
    tensors = (inputs(batch=(2, 6))[0].requires_grad_(), *leaves()[1:])
    axes = (0, None, None, None, None)
    function = func.vmap(func.vmap(attend, axes), axes)
    assert gradcheck(function, tensors, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, tensors, fast_mode=True)


def test_jacobians_and_hessians_run_the_kernel_once(monkeypatch):
    point, calls = inputs(), []
    looped = functional.jacobian(attend, point)
    assert_close(func.jacfwd(attend, (0, 1, 2, 3, 4))(*point), looped, 1e-12)
    backward = attngrad.backends.load("cpu").backward
    monkeypatch.setattr("attngrad.cpu.backward", lambda *arguments: calls.append(backward(*arguments)))
    assert_close(func.jacrev(attend, (0, 1, 2, 3, 4))(*point), looped, 1e-12)
    assert len(calls) == 1
    assert_close(func.hessian(loss, 3)(*point), functional.hessian(lambda b: loss(*point[:3], b, point[4]), point[3]))


def test_vmap_follows_its_randomness_argument():
    q, k, v, *_ = inputs()

    def dropped(randomness):
        function = func.vmap(lambda q: attngrad.attention(q, k, v, dropout=0.5), randomness=randomness)
        return function(q.expand(2, *q.shape))

    assert torch.equal(*dropped("same"))
    assert not torch.equal(*dropped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        dropped("error")
