"""The two functions that transformers calls, called directly."""

import pytest
import torch
from transformers import masking_utils as masks

from attngrad.transformers.attention import attention_forward
from attngrad.transformers.mask import build_mask
from tests.transformers.tiny import batch, build

BATCH, HEADS, QUERIES, KEYS = 2, 4, 5, 9
IDS = torch.tensor([[0, 0, 1, 1, 0, 0, 1, 1, 2, 2, 0], [3, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5]])
RULES = {
    "causal": masks.causal_mask_function,
    "bidirectional": masks.bidirectional_mask_function,
    "window": masks.sliding_window_causal_mask_function(3),
    "window of one": masks.sliding_window_causal_mask_function(1),
    "two-sided window": masks.sliding_window_bidirectional_mask_function(2),
    "chunks": masks.chunked_causal_mask_function(4, torch.tensor([0, 1])),
    "segments in chunks": masks.and_masks(
        masks.packed_sequence_mask_function(IDS), masks.chunked_overlay(4, torch.tensor([0, 1]))
    ),
}
OTHERS = {
    "union": masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(IDS - 1)),
    "strided": lambda b, h, q, k: (q - k) % 2 == 0,
    "strictly before": lambda b, h, q, k: k < q,
    "one-sided distance": lambda b, h, q, k: q - k <= 2,
    "ordered by a table": lambda b, h, q, k: IDS[b, k] <= IDS[b, q],
    "ordered by a table, in chunks": lambda b, h, q, k: (IDS[b, k] <= IDS[b, q]) & (k // 6 == q // 6),
    "ordered by a table, in segments": lambda b, h, q, k: (IDS[b, k] <= IDS[b, q]) & (IDS[b, k] // 2 == IDS[b, q] // 2),
    "unequal": lambda b, h, q, k: k != q,
    "by batch entry": lambda b, h, q, k: k <= q - b,
}


def tensors():
    torch.manual_seed(0)
    return [torch.randn(BATCH, HEADS, length, 3, requires_grad=True) for length in (QUERIES, KEYS, KEYS)]


def formula(q, k, v, visible, sinks=-torch.inf):
    scores = (q @ k.mT * 0.4).masked_fill(~visible, -1e9)
    weights = torch.cat([scores, torch.zeros_like(scores[..., :1]) + sinks], -1).softmax(-1)[..., :-1]
    return (weights * visible @ v).transpose(1, 2)


def mask_arguments(function):
    padding = torch.arange(KEYS + 2) >= torch.tensor([[0], [4]])
    sizes = {"batch_size": BATCH, "q_length": QUERIES, "kv_length": KEYS, "q_offset": 6, "kv_offset": 2}
    return sizes | {"mask_function": function, "attention_mask": padding, "allow_is_causal_skip": False}


@pytest.mark.parametrize("name", RULES | OTHERS)
def test_any_mask_function_gives_what_its_table_does(name, kernel_calls):
    arguments, (q, k, v) = mask_arguments((RULES | OTHERS)[name]), tensors()
    out, _ = attention_forward(torch.nn.Module(), q, k, v, build_mask(**arguments), scaling=0.4)
    torch.testing.assert_close(out, formula(q, k, v, masks.sdpa_mask(**arguments)))
    assert ("mask" in kernel_calls[0]) == (name in OTHERS)


def test_the_mask_acts_as_eagers_table_and_keeps_edits():
    arguments = mask_arguments(masks.causal_mask_function)
    mask, table = build_mask(**arguments), masks.eager_mask(**arguments)
    assert (mask.shape, mask.dtype, mask.dim(), mask.size(2)) == (table.shape, table.dtype, 4, QUERIES)
    assert mask.to("cpu", torch.float32) is mask
    assert mask.table is None
    for use in (lambda m: 1 - m[:, 0], lambda m: torch.cat([m, m]), lambda m: table + m.double(), lambda m: m < 0):
        torch.testing.assert_close(use(mask), use(table))
    mask[..., -1] = table[..., -1] = 0
    q, k, v = tensors()
    out, _ = attention_forward(torch.nn.Module(), q, k, v, mask, scaling=0.4)
    torch.testing.assert_close(out, formula(q, k, v, table == 0))


def test_without_a_mask_the_layer_says_what_is_visible():
    q, k, v = tensors()
    out, _ = attention_forward(torch.nn.Module(), q, k, v, None, scaling=0.4, is_causal=True, sliding_window=3)
    torch.testing.assert_close(out, formula(q, k, v, torch.ones(QUERIES, KEYS).tril(4).triu(2).bool()))


def test_a_sink_for_each_query():
    inputs = q, k, v, sinks = *tensors(), torch.randn(BATCH, HEADS, QUERIES, 1, requires_grad=True)
    out, _ = attention_forward(torch.nn.Module(), q, k, v, None, scaling=0.4, sinks=sinks)
    expected, dout = formula(q, k, v, torch.tensor(True), sinks), torch.randn_like(out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, inputs, dout))


@pytest.mark.parametrize("name", ["head_mask", "block_indices", "indices", "something_new"])
def test_what_is_not_supported_is_refused_by_name(name):
    attention_forward(torch.nn.Module(), *tensors(), None, **{name: None})
    with pytest.raises(ValueError, match=name):
        attention_forward(torch.nn.Module(), *tensors(), None, **{name: torch.ones(HEADS)})


def test_a_model_may_be_given_what_its_eager_attention_ignores_too():
    model, inputs = build("llama"), batch("llama")
    assert torch.equal(model(**inputs, token_type_ids=inputs["input_ids"]).logits, model(**inputs).logits)
    with pytest.raises(ValueError, match="head_mask"):
        model(**inputs, head_mask=torch.ones(2, 4))
