"""Skipping like layers must change no figure."""

import pytest
import torch
from torch import nn

from attngrad.memory import account
from attngrad.memory.trace.repeats import Repeats
from tests.memory.families import small_config


def figures(ledger):
    held = ledger.changed(accumulate=True)
    return sorted(ledger.entries), list(ledger.by_layer), ledger.at_peak, held.at_peak, ledger.extra_arithmetic


@pytest.mark.parametrize(
    ("family", "depth", "options"),
    [
        ("LlamaForCausalLM", {"num_hidden_layers": 6}, {}),
        ("LlamaForCausalLM", {"num_hidden_layers": 6}, {"length": 4}),  # the peak is at the end of the backward pass
        ("LlamaForCausalLM", {"num_hidden_layers": 6}, {"recompute": True, "lora_rank": 2, "quantize": 4}),
        ("LlamaForCausalLM", {"num_hidden_layers": 6}, {"recompute": True, "precision": "autocast"}),
        ("Gemma2ForCausalLM", {"num_hidden_layers": 8}, {}),  # two sorts of layer take turns
        ("MixtralForCausalLM", {"num_hidden_layers": 5, "output_router_logits": True}, {}),
        ("T5ForConditionalGeneration", {"num_layers": 6}, {}),
    ],
)
def test_skipping_changes_nothing(family, depth, options, monkeypatch):
    config, options = small_config(family, **depth), {"batch": 3, "length": 40} | options
    skipping = figures(account(config, **options))
    monkeypatch.setattr(Repeats, "call", lambda self, layer, run, args, kwargs: run(*args, **kwargs))
    assert skipping == figures(account(config, **options))


class Powers(nn.Linear):
    calls = 0

    def __init__(self, steps):
        super().__init__(5, 5)
        self.steps = steps

    def forward(self, x):
        Powers.calls += 1
        for _ in range(self.steps):
            x = super().forward(x)
        return x


def test_only_layers_with_the_same_settings_are_skipped(monkeypatch):
    monkeypatch.setattr(Powers, "calls", 0)
    steps = [1] * 20 + [3] + [1] * 20
    ledger = account(nn.Sequential(*map(Powers, steps)), inputs=torch.empty(7, 5))
    assert list(ledger.by_layer.values()) == [count * 7 * 5 * 4 for count in steps]
    assert Powers.calls == 5
