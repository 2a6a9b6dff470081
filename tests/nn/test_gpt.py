import gc
import tracemalloc

import numpy as np
import pytest

from attngrad import nn
from tests.nn.helpers import assert_gradients, batch, distance, small_gpt


@pytest.mark.parametrize(
    "settings",
    [{}, {"bias": True, "tied": False, "kv_heads": 1, "dropout": 0.2}, {"attention": "plain", "dropout": 0.2}],
    ids=str,
)
def test_gradients_match_finite_differences(settings):
    assert_gradients(small_gpt(**settings), *batch(), seed=3)


def test_gradients_from_the_logits():
    assert_gradients(small_gpt(layers=1), batch()[0])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("attention", ["fused", "plain"])
def test_recomputation_gives_the_same_bits_from_one_array_a_block(attention, dtype):
    results = []
    for recompute in False, True:
        model = small_gpt(dtype, dropout=0.3, attention=attention, recompute=recompute)
        np.random.seed(0)
        model.forward(*batch())
        np.random.seed(int(recompute))  # the second pass must not draw again
        results.append(model.backward()[1])
    assert [name for name in model.kept() if "blocks" in name] == ["blocks.0.input", "blocks.1.input"]
    for name, gradient in results[0].items():
        np.testing.assert_array_equal(results[1][name], gradient, strict=True)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 5e-2)])
def test_narrow_dtypes_follow_float64(dtype, tolerance):
    narrow, exact = small_gpt(dtype, dropout=0.1), small_gpt(dropout=0.1)
    exact.params.update(narrow.params)
    assert narrow.forward(*batch(), seed=1) == pytest.approx(exact.forward(*batch(), seed=1), rel=tolerance)
    grads, expected = narrow.backward()[1], exact.backward()[1]
    for name, gradient in grads.items():
        assert gradient.dtype == dtype
        assert distance(gradient, expected[name]) < tolerance, name


def test_a_plain_block_keeps_the_textbook_sixteen_units_and_the_weights():
    block, x = nn.Block(12, 3, attention="plain", dropout=0.1, dtype="bfloat16"), np.ones((2, 5, 12), "bfloat16")
    block.forward(x)
    kept = block.kept_bytes()
    assert kept.pop("attention.heads.weights") == 2 * 3 * 5 * 5 * 2
    assert sorted(size / x.nbytes for size in kept.values()) == [1] * 8 + [4] * 2


@pytest.mark.parametrize("settings", [{}, {"attention": "plain"}, {"recompute": True}], ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_list_is_what_the_allocator_holds(dtype, settings):
    model, (tokens, targets) = small_gpt(dtype, width=64, length=48, dropout=0.1, **settings), batch(16, 48)
    model.forward(tokens, targets)  # compiles
    model.release()
    tracemalloc.start()
    try:
        model.forward(tokens, targets)
        gc.collect()
        arrays = tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)])
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in arrays.traces) == pytest.approx(sum(model.kept_bytes().values()), rel=0.002)


def test_a_token_cannot_see_the_future_or_another_document():
    model, tokens = small_gpt(), batch()[0]
    changed = tokens.copy()
    changed[:, 2] = (tokens[:, 2] + 1) % 11
    segments = np.array([0, 0, 0, 0, 1, 1, 1])
    same = model.forward(tokens, segments=segments) == model.forward(changed, segments=segments)
    assert same.all(axis=(0, 2)).tolist() == [True, True, False, False, True, True, True]


def test_greedy_generation_takes_the_likeliest_token_past_the_length():
    model, tokens = small_gpt(dropout=0.5), [3, 1, 4]
    with model.evaluating():
        for _ in range(12):
            tokens.append(model.forward(tokens[-9:])[-1].argmax())
    assert list(model.generate([3, 1, 4], 12, temperature=0)) == tokens[3:]
    assert list(model.generate([3, 1, 4], 12, top_k=1)) == tokens[3:]
    assert list(model.generate([3], 20, seed=1)) == list(model.generate([3], 20, seed=1))
    assert list(model.generate([3], 20, seed=1)) != list(model.generate([3], 20, seed=2))


def test_bad_calls_are_named():
    model = small_gpt()
    with pytest.raises(ValueError, match="L at most 9"):
        model.forward(np.zeros((1, 10), int))
    model.forward([1, 2])
    with pytest.raises(TypeError, match="backward needs dout"):
        model.backward()
    with pytest.raises(ValueError, match="temperature is -1"):
        model.generate([1], 3, temperature=-1)
