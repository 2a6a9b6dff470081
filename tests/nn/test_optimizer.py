import numpy as np
import pytest

from attngrad import nn
from tests.nn.helpers import batch, small_gpt


def test_it_follows_pytorch_with_and_without_clipping():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    params = {"W": rng.standard_normal((37, 5)), "b": rng.standard_normal(5)}
    theirs = {name: torch.tensor(array) for name, array in params.items()}
    groups = [{"params": [theirs["W"]], "weight_decay": 0.1}, {"params": [theirs["b"]], "weight_decay": 0}]
    peer, optimizer = torch.optim.AdamW(groups, lr=0.02, betas=(0.9, 0.99)), nn.AdamW(params, 0.02)
    for size in 1e-3, 10, 1e-2, 3:
        grads = {name: size * rng.standard_normal(array.shape) for name, array in params.items()}
        for name, tensor in theirs.items():
            tensor.grad = torch.tensor(grads[name])
        assert optimizer.step(grads) == pytest.approx(torch.nn.utils.clip_grad_norm_(theirs.values(), 1).item())
        peer.step()
    for name, array in params.items():
        np.testing.assert_allclose(array, theirs[name], rtol=0, atol=1e-8)  # PyTorch adds 1e-6 to the norm


def test_mixed_precision_takes_sixteen_bytes_a_parameter():
    model = small_gpt("bfloat16", bias=True)
    optimizer = nn.AdamW(model.params)
    model.forward(*batch())
    _, grads = model.backward()
    optimizer.step(grads)
    held = sum(array.nbytes for arrays in (model.params, grads, optimizer.state) for array in arrays.values())
    assert held == 16 * sum(array.size for array in model.params.values())


def test_the_master_copy_gathers_updates_too_small_for_bfloat16():
    params = {"b": np.ones(3, "bfloat16")}
    optimizer = nn.AdamW(params, 1e-3)
    for _ in range(125):
        optimizer.step({"b": np.full(3, 0.5, "bfloat16")})
    assert params["b"].tolist() == [0.875] * 3


def test_weights_written_between_steps_replace_the_master_copy():
    params = {"b": np.ones(2, "bfloat16")}
    optimizer = nn.AdamW(params, 1e-3)
    params["b"][0] = 3
    optimizer.step({"b": np.ones(2, "bfloat16")})
    np.testing.assert_allclose(optimizer.master["b"], [2.999, 0.999], rtol=1e-6)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_gradient_that_is_not_finite_changes_nothing(bad):
    params = {"a": np.ones(3), "b": np.ones(3)}
    optimizer = nn.AdamW(params)
    with pytest.raises(FloatingPointError, match="nothing was updated"):
        optimizer.step({"a": np.ones(3), "b": np.array([0, bad, 0])})
    assert (params["a"] == 1).all()
    assert optimizer.steps == 0
    assert not any(array.any() for array in optimizer.state.values())


def test_gradients_must_fit_the_parameters():
    optimizer = nn.AdamW({"W": np.ones((2, 3))})
    with pytest.raises(ValueError, match="no entry for the parameter W"):
        optimizer.step({})
    with pytest.raises(ValueError, match=r"shape \(3, 2\); expected \(2, 3\)"):
        optimizer.step({"W": np.ones((3, 2))})


def test_the_schedule():
    rates = [nn.warmup_cosine(step, 2000) for step in (1, 50, 100, 1050, 2000, 3000)]
    assert rates == pytest.approx([1e-5, 5e-4, 1e-3, 5.5e-4, 1e-4, 1e-4])
