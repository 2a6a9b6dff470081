import numpy as np
import pytest

from attngrad import nn
from attngrad.nn.trainer import check_text_size
from tests.nn.helpers import small_gpt


def test_the_score_counts_each_held_out_token_once():
    tokens = np.random.default_rng(0).integers(11, size=330)
    model = small_gpt(dropout=0.5)
    held_out, losses = tokens[-33:], []
    with model.evaluating():
        for start in range(0, 32, 9):
            window = held_out[start : start + 10]
            losses += [model.forward(window[:-1], window[1:])] * (len(window) - 1)
    assert nn.Trainer(model, tokens, nn.Recipe(batch=2)).score_held_out() == pytest.approx(np.mean(losses), rel=1e-12)


def test_training_never_reads_the_held_out_tenth():
    tokens = np.array([1] * 18 + [99] * 2)  # the model would refuse 99
    trainer = nn.Trainer(small_gpt(), tokens, nn.Recipe(batch=100, warmup=0))
    assert trainer.step() > trainer.step()


def test_the_stated_least_size_is_the_least_that_works():
    for length in range(1, 200):
        least = next(size for size in range(20, 300) if size - size // 10 > length)
        check_text_size(least, length)
        with pytest.raises(ValueError, match="too short"):
            check_text_size(least - 1, length)
