"""Traces of plain modules."""

import copy

import pytest
import torch
from torch import nn

import attngrad
from attngrad.memory import account, fit, largest
from tests.memory.real_step import measure


def encoder():
    layer = nn.TransformerEncoderLayer(48, 4, 100, batch_first=True)
    return nn.TransformerEncoder(layer, 5, enable_nested_tensor=False)


class Experts(nn.Module):
    """Routing by value, with shapes that depend on it."""

    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(48, 4), nn.ModuleList(nn.Linear(48, 48) for _ in range(4))

    def forward(self, x):
        x = x.flatten(0, 1)
        weights, chosen = self.gate(x).softmax(-1).max(-1)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            if (mine := chosen == number).any():
                out.index_add_(0, mine.nonzero().squeeze_(1), expert(x[mine]).tanh() * weights[mine, None])
        return out


class Normalised(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(48, 90), nn.BatchNorm1d(70), nn.ReLU(inplace=True), nn.Dropout(), nn.Linear(90, 3))


@pytest.mark.parametrize("make", [encoder, Experts, Normalised])
def test_a_module_matches_a_real_step_and_is_left_unchanged(make):
    torch.manual_seed(0)
    model, x = make(), torch.randn(6, 70, 48)
    before, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    ledger = account(model, inputs=x, loss=lambda out: out.square().mean(), target="cpu")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(parameter.grad is None for parameter in model.parameters())
    real = measure(model, lambda: model(x.clone()).square().mean())
    assert not ledger.notes
    assert ledger.saved == pytest.approx(real.saved, rel=0.005)
    if make is not Experts:  # its temporaries depend on how the tokens happen to be shared
        assert ledger.peak == pytest.approx(real.peak, rel=0.03)


def test_options_apply_to_any_module():
    ledger = account(encoder(), inputs=lambda batch, length: torch.randn(batch, length, 48), batch=2, length=300)
    assert "attention weights" in ledger.changed(attention="plain").by_kind
    assert "attention weights" not in ledger.changed(attention="fused", target="cpu").by_kind
    assert ledger.changed(recompute=True).saved == 5 * 2 * 300 * 48 * 4
    assert 2 * ledger.changed(precision="bf16").weights == ledger.weights
    batch = largest(ledger, "batch", "2GB")
    assert fit(ledger.changed(batch=batch), "2GB").fits
    assert not fit(ledger.changed(batch=batch + 1), "2GB").fits


def test_recomputation_passes_over_a_layer_that_works_in_place():
    model = nn.Sequential(nn.Linear(3, 5), nn.ReLU(inplace=True), nn.Linear(5, 2))
    assert account(model, inputs=torch.ones(7, 3), recompute=True).saved == 7 * (3 + 5) * 4


def test_an_lstm_keeps_its_gates():
    ledger = account(nn.LSTM(3, 5), inputs=torch.ones(4, 2, 3))
    assert ledger.saved > 4 * 2 * 4 * 5 * 4
    assert torch.backends.mkldnn.enabled


def test_a_compiled_module_is_traced_as_it_is_written():
    def never(*_):
        raise AssertionError("a trace compiles nothing")

    model, x = Normalised(), torch.ones(2, 70, 48)
    assert account(torch.compile(model, backend=never), inputs=x).peak == account(model, inputs=x).peak


def test_a_huge_module_on_the_meta_device_allocates_nothing():
    model = nn.Linear(10**6, 10**6, bias=False, device="meta")
    ledger = account(model, inputs=torch.empty(10**5, 10**6, device="meta"), optimizer="sgd")
    assert (ledger.weights, ledger.saved) == (4 * 10**12, 4 * 10**11)


def test_our_attention_keeps_in_a_trace_what_it_keeps_in_numpy():
    class Attending(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(9, 9, dtype=torch.bfloat16))

        def forward(self, q, k, v):
            return attngrad.attention(q, k, v, bias=self.bias, dropout=0.1)

    inputs = tuple(torch.empty(2, 3, 9, 8, dtype=torch.bfloat16) for _ in range(3))
    rows = 2 * 3 * 9
    assert account(Attending(), inputs=inputs).saved == 3 * rows * 8 * 2 + rows * 8 * 4 + rows * 2 * 4 + 8


def test_a_branch_on_unknown_values_is_reported():
    class Clamping(nn.Linear):
        def forward(self, x):
            out = super().forward(x)
            return out.clamp(-1, 1) if out.isinf().any() else out

    assert "branches on values" in account(Clamping(3, 4), inputs=torch.ones(2, 3)).notes[0]


def test_pytorch_is_as_it_was_after_a_failed_trace():
    with pytest.raises(ValueError, match="TransformerEncoder could not be traced"):
        account(encoder(), inputs=torch.ones(2, 3, 47), precision="autocast")
    assert nn.functional.dropout(torch.ones(3, requires_grad=True)).grad_fn.name() == "MulBackward0"
    with torch.autocast("cpu"):
        assert torch.ones(3, dtype=torch.bfloat16).softmax(0).dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (nn.Linear(3, 4), {}, TypeError, "needs example inputs"),
        (nn.Linear(3, 4), {"inputs": torch.ones(3), "batch": 4}, ValueError, "fix the batch and length"),
        (nn.Linear(3, 4), {"inputs": torch.ones(3), "recompute": True}, ValueError, "no ModuleList"),
        (nn.Linear(3, 4).requires_grad_(False), {"inputs": torch.ones(3)}, ValueError, "no parameter that requires"),
        (7e9, {"inputs": torch.ones(3)}, TypeError, "go together with an nn.Module"),
    ],
)
def test_bad_calls(model, options, error, message):
    with pytest.raises(error, match=message):
        account(model, **options)
