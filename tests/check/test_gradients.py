import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from attngrad import check_gradients, numeric_gradient, reference
from attngrad.check import MISTAKES, right_gradients
from tests.check.planted import attention_backward, attention_forward

SMALL, LARGE = (3, 5), (150, 40)


def normal(*shape, dtype=np.float64, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(dtype)


def tanh_backward(dout, x):
    return {"x": dout * (1 - np.tanh(x) ** 2)}


def tanh(x):
    return np.tanh(x)


@pytest.mark.parametrize("fault", [None, "mask ignored"])
def test_a_large_attention_takes_at_most_300_calls(fault):
    calls = []

    def forward(q, k, v):  # doubled, so that it is not recognised and the faults must be searched for
        calls.append(1)
        return 2 * attention_forward(q, k, v)

    inputs = dict(zip("qkv", normal(3, 2, 4, 128, 64, dtype=np.float32), strict=True))
    report = check_gradients(forward, inputs, lambda dout, **inputs: attention_backward(fault, 2 * dout, **inputs))
    assert report.wrong == (["q", "k", "v"] if fault else [])
    assert report.forward_calls == len(calls) <= 300


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("lost", "place"),
    [
        (np.s_[1, 2, 37], "x[1, 2, 37, :] (batch 1, head 2, row 37)"),
        (np.s_[:, :, 64:], "x[:, :, 64:70, :] (row 64:70)"),
        (np.s_[:, 1, :, 5:9], "x[:, 1, :, 5:9] (head 1, column 5:9)"),
        (np.s_[0, 1, 20, 7], "x[0, 1, 20, 7] (batch 0, head 1, row 20, column 7)"),
    ],
)
def test_the_search_finds_where_a_fault_lies(lost, place, dtype):
    def backward(dout, x):
        gradient = tanh_backward(dout, x)["x"]
        gradient[lost] = 0
        return {"x": gradient}

    report = check_gradients(tanh, {"x": normal(2, 3, 70, 24, dtype=dtype) / 2}, backward)
    assert report.findings["x"].place == place


def test_the_textbook_layer_has_errors_under_1e_6():
    rng = np.random.RandomState(42)
    inputs = {"X": rng.randn(2, 4, 8) * 0.5} | {name: rng.randn(8, 8) * 0.1 for name in ("Wq", "Wk", "Wv", "Wo")}
    report = check_gradients(
        lambda **inputs: reference.multi_head_forward(**inputs, heads=2).out,
        inputs,
        lambda dout, **inputs: right_gradients(dout, reference.multi_head_forward(**inputs, heads=2)),
    )
    report.assert_ok()
    assert all(0 < finding.largest_relative < 1e-6 for finding in report.findings.values())


@pytest.mark.parametrize("name", ["path-k-missing", "batch-not-summed", "heads-misordered", "dk-not-transposed"])
def test_a_layer_is_recognised_whatever_its_names(name):
    def steps(inputs):
        return reference.multi_head_forward(*inputs.values(), 3, causal=True)

    inputs = {"x": normal(2, 5, 12)} | dict(zip(("w_q", "w_k", "w_v", "w_o"), normal(4, 12, 12) / 3, strict=True))
    report = check_gradients(
        lambda **inputs: steps(inputs).out,
        inputs,
        lambda dout, **inputs: list(MISTAKES[name].backward(dout, steps(inputs)).values()),
        every_entry=False,
    )
    assert [(found.name, list(found.inputs)) for found in report.diagnoses] == [(name, report.wrong)]


@pytest.mark.parametrize("name", ["scale-from-width", "batch-not-summed"])
def test_of_two_mistakes_that_halve_a_gradient_the_one_that_explains_more_is_named(name):
    def backward(dout, X, params):
        steps = reference.multi_head_forward(X, **params, heads=4)
        halved = {name: x / (1 if name == "X" else 2) for name, x in right_gradients(dout, steps).items()}
        gradients = halved if name == "batch-not-summed" else MISTAKES[name].backward(dout, steps)
        return {"X": gradients.pop("X"), "params": gradients}

    inputs = {"params": dict(zip(("Wq", "Wk", "Wv", "Wo"), normal(4, 8, 8) / 3, strict=True)), "X": normal(2, 5, 8)}
    report = check_gradients(
        lambda X, params: reference.multi_head_forward(X, **params, heads=4).out, inputs, backward, every_entry=False
    )
    assert [found.name for found in report.diagnoses] == [name]


def test_attention_is_recognised_in_another_librarys_layout_and_names():
    def steps(attn_mask, **arrays):
        return reference.attention_forward(*(x.swapaxes(1, 2) for x in arrays.values()), mask=attn_mask)

    def backward(dout, **inputs):
        return [
            x.swapaxes(1, 2) for x in MISTAKES["scale-twice"].backward(dout.swapaxes(1, 2), steps(**inputs)).values()
        ]

    inputs = dict(zip("qkv", normal(3, 1, 5, 2, 3), strict=True)) | {"attn_mask": normal(5, 5) > -0.5}
    report = check_gradients(lambda **inputs: steps(**inputs).O.swapaxes(1, 2), inputs, backward)
    assert [found.name for found in report.diagnoses] == ["scale-twice"]


@pytest.mark.parametrize(
    ("spoil", "diagnosis"),
    [(np.matrix_transpose, "transposed"), (lambda dw: np.stack([dw / 4, dw * 0.75]), "batch-not-summed")],
)
def test_a_gradient_of_the_wrong_shape(spoil, diagnosis):
    inputs = {"x": normal(4, 3), "w": normal(3, 5)}
    report = check_gradients(lambda x, w: x @ w, inputs, lambda dout, x, w: (dout @ w.T, spoil(x.T @ dout)))
    assert (report.wrong, report.diagnoses[0].name) == (["w"], diagnosis)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("reduce", [np.copy, np.sum])
@pytest.mark.parametrize(("at_zero", "slope"), [(0, 1), (1, 1), (0, 1.2)])
def test_a_kink_neither_raises_an_alarm_nor_hides_a_fault(at_zero, slope, reduce, shape, dtype):
    x = normal(*shape, dtype=dtype).round()
    report = check_gradients(
        lambda x: reduce(np.maximum(x, 0)), {"x": x}, lambda dout, x: dout * np.where(x == 0, at_zero, slope * (x > 0))
    )
    assert (report.ok, report.wrong) == ((True, []) if slope == 1 else (False, ["x"]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("forward", "prepare"),
    [
        (torch.log, lambda x: x.abs() + 1e-5),
        (torch.exp, lambda x: x * 1e-6),
        (torch.sin, lambda x: x * 100),
        (lambda x: torch.layer_norm(x, x.shape[-1:]), lambda x: x + 1000),
        (lambda x: x.float().softmax(-1).to(x.dtype), torch.clone),
        (lambda x: x.softmax(-1).sum(), torch.clone),
        (lambda x: x.log_softmax(-1), lambda x: x + torch.full_like(x, -torch.inf).triu(2)),
        (lambda x: x.softmax(-1), lambda x: x + torch.full_like(x, -1e9).triu(2)),
        (lambda x: x.cumsum(-1).relu().cumsum(-1), torch.clone),
        (lambda x: (x.sin(), x.square().sum(-1)), torch.clone),
        (lambda x: x.max(-1), torch.clone),
        (lambda x: x.mul_(2).sin_(), torch.clone),
    ],
)
def test_awkward_but_correct_functions_pass(forward, prepare, shape, dtype):
    check_gradients(lambda x: forward(x), {"x": prepare(torch.tensor(normal(*shape), dtype=dtype))}).assert_ok()


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (lambda x: np.tanh(x) + np.random.default_rng().normal(size=x.shape) / 10, np.float64),
        (lambda x: np.tanh(x) + 1e7, np.float32),
        (lambda x: np.tanh(x) + 1e5 - 1e5, np.float32),
        (lambda x: np.tanh(x) * np.nan, np.float32),
        (tanh, ml_dtypes.bfloat16),
    ],
)
def test_too_much_noise_is_neither_ok_nor_wrong(forward, dtype, shape):
    report = check_gradients(forward, {"x": normal(*shape, dtype=dtype)}, tanh_backward)
    assert (bool(report), report.wrong, report.undecided) == (False, [], ["x"])
    with pytest.raises(AssertionError, match="CANNOT TELL: x"):
        report.assert_ok()


def test_a_gross_fault_shows_even_in_bfloat16():
    assert check_gradients(tanh, {"x": normal(*LARGE, dtype=ml_dtypes.bfloat16)}, lambda dout, x: -dout).wrong == ["x"]


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite(value, shape):
    def backward(dout, x):
        gradient = tanh_backward(dout, x)["x"]
        gradient[2, 1] = value
        return gradient

    report = check_gradients(tanh, {"x": normal(*shape)}, backward)
    assert (report.wrong, report.findings["x"].region) == (["x"], ((2, 3), (1, 2)))


def test_a_missing_gradient_is_wrong():
    report = check_gradients(lambda x, y: x * y, {"x": normal(3), "y": normal(3)}, lambda dout, x, y: {"x": dout * y})
    assert report.wrong == ["y"]
    assert "no gradient came back" in str(report)


@pytest.mark.parametrize("library", [np.array, torch.tensor])
@pytest.mark.parametrize("calls", [7, 10**6])
def test_the_users_arrays_are_unchanged(library, calls):
    weight, left = library(normal(4)), iter(range(calls))

    def forward(x):
        weight[...] = x  # a layer that takes its argument into its own array
        x *= 2
        if next(left, None) is None:
            raise KeyError("broken")
        return x

    try:
        check_gradients(forward, {"x": weight}, lambda dout, x: 2 * dout).assert_ok()
    except KeyError:
        assert calls == 7
    np.testing.assert_array_equal(weight, normal(4))


def test_strides_reach_the_function():
    def backward(dout, x):
        return tanh_backward(dout, x.ravel(order="K").reshape(x.shape))

    assert check_gradients(tanh, {"x": normal(3, 5)}, backward).ok
    assert check_gradients(tanh, {"x": normal(5, 6).T[::-2]}, backward).wrong == ["x"]
    assert check_gradients(tanh, {"x": np.broadcast_to(normal(5), (3, 5))}, tanh_backward).ok


def test_pytorch_custom_functions_and_constants():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, c):
            ctx.save_for_backward(a, b, c)
            return a * b * c

        @staticmethod
        def backward(ctx, dout):
            a, b, c = ctx.saved_tensors
            return dout * b * c, dout * a, None

    a, b, c = torch.tensor(normal(3, 6), dtype=torch.float32)
    inputs = {"a": a.requires_grad_(), "b": b.requires_grad_(), "c": c, "pick": torch.tensor([0, 4, 4])}
    with torch.no_grad():
        report = check_gradients(lambda a, b, c, pick: Product.apply(a, b, c)[pick], inputs)
    assert (report.wrong, report.not_tried) == (["b"], ["c: it does not require a gradient"])
    assert a.grad is None


def test_jax():
    inputs = {"x": jnp.asarray(normal(3, 4), jnp.float32), "y": jnp.asarray(normal(4), jnp.float32)}
    assert check_gradients(lambda x, y: jnp.sin(x) * y, inputs).ok
    report = check_gradients(lambda x, y: jnp.sin(x) * jax.lax.stop_gradient(y), inputs)
    assert (report.wrong, report.diagnoses[0].name) == (["y"], "zero")


def test_jax_parameters_in_a_tree():
    def forward(params, x):
        first, second = params["layers"]
        return {"y": jnp.sin(x * first) * jax.lax.stop_gradient(second), "count": 3}

    x, *layers = jnp.asarray(normal(3, 4), jnp.float32)
    report = check_gradients(forward, {"params": {"layers": layers}, "x": x})
    assert (list(report.findings), report.wrong) == (["params.layers.0", "params.layers.1", "x"], ["params.layers.1"])


def test_a_backward_pass_mirrors_the_structure_of_the_inputs_and_the_result():
    def backward(dout, rows, params):
        assert dout[1] is None
        return None, {"w": np.eye(4)[rows].T @ dout[0]}

    inputs = {"rows": np.array([0, 3, 3]), "params": {"w": normal(4, 2)}}
    check_gradients(lambda rows, params: (params["w"][rows], rows), inputs, backward).assert_ok()


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("share", [1, 0])
def test_a_large_output_does_not_hide_a_small_one(share, shape):
    report = check_gradients(
        lambda x: (1e6 * np.sin(x), np.mean(x**2)),
        {"x": normal(*shape)},
        lambda dout, x: dout[0] * 1e6 * np.cos(x) + share * dout[1] * 2 * x / x.size,
    )
    assert (report.ok, "seen through result.1" in str(report)) == (share == 1, share == 0)


def test_attention_that_returns_more_than_its_output_is_recognised():
    report = check_gradients(
        lambda **inputs: (attention_forward(**inputs), None),
        dict(zip("qkv", normal(3, 1, 1, 4, 3), strict=True)),
        lambda dout, **inputs: attention_backward("no scale", dout[0], **inputs),
    )
    assert [found.name for found in report.diagnoses] == ["scale-missing"]


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_gradients_whose_squares_are_out_of_range(scale, shape):
    def check(factor):
        return check_gradients(lambda x: np.sin(x) * scale, {"x": normal(*shape)}, lambda d, x: d * np.cos(x) * factor)

    assert check(scale).ok
    assert check(2 * scale).wrong == ["x"]


@pytest.mark.parametrize("shape", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("forward", "dtype"),
    [
        (lambda x: x * 1e-3 + 100 - 100, torch.bfloat16),
        (lambda x: (x * 1e-4).exp().float(), torch.bfloat16),
        (lambda x: x * 1e-9 + 1 - 1, torch.float32),
    ],
)
def test_an_output_that_rounds_to_a_constant_is_undecided(forward, dtype, shape):
    assert check_gradients(forward, {"x": torch.tensor(normal(*shape), dtype=dtype)}).undecided == ["x"]


def test_a_forward_pass_that_ignores_its_argument_is_wrong():
    x = normal(*SMALL, dtype=np.float32)
    report = check_gradients(lambda **_: np.tanh(x), {"x": x}, tanh_backward)
    assert report.wrong == ["x"]
    assert "does not depend on it" in str(report)


@pytest.mark.parametrize("shape", [(4, 6), (40, 30)])
@pytest.mark.parametrize("seed", range(4))
def test_a_median_among_near_ties_raises_no_alarm(seed, shape):
    x = torch.tensor(normal(*shape, seed=seed).round() + 1e-6 * normal(*shape, seed=9), dtype=torch.float32)
    assert not check_gradients(lambda x: x.median(), {"x": x}, seed=seed).wrong


def test_a_few_entries_among_many_ties_raise_no_alarm():
    for seed in range(20):
        x = torch.tensor((2 * normal(4, 6, seed=seed)).round() / 2 + 1e-6 * normal(4, 6), dtype=torch.float32)
        assert not check_gradients(lambda x: x.topk(3).values.softmax(-1), {"x": x}, seed=seed).wrong


def test_empty_and_scalar_inputs():
    inputs = {"x": np.zeros((0, 3)), "y": np.float64(0.3)}
    check_gradients(lambda x, y: x.sum() + y**2, inputs, lambda dout, x, y: (x, 2 * y * dout)).assert_ok()


def test_the_heat_map_marks_the_faulty_row():
    report = check_gradients(tanh, {"x": normal(3, 5) / 9}, lambda d, x: tanh_backward(d, x)["x"] * [[1], [0], [1]])
    rows = [line.split()[1] for line in report.heat_map().splitlines()[1:]]
    assert rows[0] == rows[2] == "·····"
    assert set(rows[1]) <= set("▓█")


@pytest.mark.parametrize(
    ("inputs", "backward", "message"),
    [
        ([normal(3)], tanh_backward, "inputs is a list"),
        ({"x": np.arange(3)}, tanh_backward, "no floating-point array"),
        ({"x": normal(3) * 1j}, tanh_backward, "complex128"),
        ({"x": normal(3)}, None, "pass the backward function"),
        ({"x": normal(3)}, lambda dout, x: {"z": dout}, r"backward returned \['z'\]"),
        ({"x": normal(3)}, lambda dout, x: {"x": "dout"}, "the gradient of x is a str"),
    ],
)
def test_bad_arguments(inputs, backward, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_gradients(tanh, inputs, backward)


def test_numeric_gradient():
    x, w, dout = normal(2, 3), normal(3, 4), normal(2, 4, seed=1)
    np.testing.assert_allclose(numeric_gradient(lambda x: np.sin(x).sum(), x), np.cos(x), rtol=1e-8)
    np.testing.assert_allclose(numeric_gradient(lambda x: (x**3).sum(), [1, 2], step=1e-3), [3, 12], rtol=1e-8)
    gradients = numeric_gradient(lambda x, w: x @ w, {"x": torch.tensor(x), "w": torch.tensor(w)}, dout)
    np.testing.assert_allclose(gradients["w"], x.T @ dout, rtol=1e-8)
    both = numeric_gradient(lambda x: (np.sin(x), x.argmax(), x.sum()), x, (x, None, 2.0))
    np.testing.assert_allclose(both, x * np.cos(x) + 2, rtol=1e-8)
    with pytest.raises(ValueError, match="pass dout"):
        numeric_gradient(np.sin, x)
