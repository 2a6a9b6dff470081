import itertools

import pytest
import torch

import attngrad.torch as flash

HEADS, KEY_HEADS, SIZE = 6, 2, 5
OPTIONS = [
    {},
    {"causal": True},
    {"window_size": (2, 1)},
    {"window_size": (-1, 0), "softmax_scale": 0.7},
    {"window_size": (3, 4), "causal": True, "softcap": 1.5},
]


def formula(q, k, v, slopes=None, causal=False, window_size=(-1, -1), softmax_scale=SIZE**-0.5, softcap=0.0):
    """FlashAttention's documented result for one sequence (L, H, D), and its lse."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("ihd,jhd->hij", q, k) * softmax_scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if slopes is not None:
        scores = scores - slopes[:, None, None] * ahead.abs()
    left, right = (bound if bound >= 0 else 10**6 for bound in window_size)
    weights = scores.exp() * ((ahead >= -left) & (ahead <= (0 if causal else right)))
    total = weights.sum(-1, keepdim=True)
    return torch.einsum("hij,jhd->ihd", weights / total.where(total > 0, 1), v), total[..., 0].log()


def tensors(queries, keys):
    torch.manual_seed(0)
    shapes = (*queries, HEADS, SIZE), (*keys, KEY_HEADS, SIZE), (*keys, KEY_HEADS, SIZE + 2)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def cumulative(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def slopes_for(kind, sequences):
    """What to pass, and each sequence's own."""
    slopes = torch.linspace(0.1, 0.9, sequences * HEADS, dtype=torch.float64).view(sequences, HEADS)
    return {"none": (None, [None] * sequences), "shared": (slopes[0], [slopes[0]] * sequences)}.get(
        kind, (slopes, slopes)
    )


def assert_same(out, expected, inputs):
    torch.testing.assert_close(out, expected)
    assert out.is_contiguous()  # callers view it
    dout = torch.randn_like(out)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, dout), torch.autograd.grad(expected, inputs, dout))


@pytest.mark.parametrize("alibi", ["none", "shared", "per sequence"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (4, 9), (9, 4), (1, 8)])
def test_batch_follows_the_formula(queries, keys, options, alibi):
    q, k, v = tensors((3, queries), (3, keys))
    slopes, each = slopes_for(alibi, 3)
    out, lse, _ = flash.flash_attn_func(q, k, v, alibi_slopes=slopes, return_attn_probs=True, **options)
    outs, lses = zip(*(formula(*sequence, **options) for sequence in zip(q, k, v, each, strict=True)), strict=True)
    assert_same(out, torch.stack(outs), (q, k, v))
    torch.testing.assert_close(lse, torch.stack(lses))


@pytest.mark.parametrize("alibi", ["none", "shared", "per sequence"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_packed_sequence_has_its_own_alignment(options, alibi):
    queries, keys = [3, 0, 7, 1, 4, 2], [8, 2, 3, 6, 4, 0]
    q, k, v = tensors([sum(queries)], [sum(keys)])
    slopes, each = slopes_for(alibi, len(keys))
    out, lse, _ = flash.flash_attn_varlen_func(
        q, k, v, cumulative(queries), cumulative(keys), 7, 8, alibi_slopes=slopes, return_attn_probs=True, **options
    )
    sequences = zip(q.split(queries), k.split(keys), v.split(keys), each, strict=True)
    outs, lses = zip(*(formula(*sequence, **options) for sequence in sequences), strict=True)
    assert_same(out, torch.cat(outs), (q, k, v))
    torch.testing.assert_close(lse, torch.cat(lses, 1))


@pytest.mark.parametrize("alibi", ["none", "per sequence"])
def test_tokens_past_the_last_sequence_take_no_part(alibi):
    q, k, v = (x.detach() for x in tensors([9], [9]))
    k[7:] = v[7:] = torch.nan
    ends, slopes = cumulative([3, 4]), slopes_for(alibi, 2)[0]
    out = flash.flash_attn_varlen_func(q, k, v, ends, ends, 4, 4, alibi_slopes=slopes)
    expected = flash.flash_attn_varlen_func(q[:7], k[:7], v[:7], ends, ends, 4, 4, alibi_slopes=slopes)
    torch.testing.assert_close(out[:7], expected)
    assert not out[7:].any()


def test_packed_forms():
    qkv, ends = torch.randn(2, 7, 3, 4, SIZE), cumulative([7, 7])
    expected = flash.flash_attn_func(*qkv.unbind(2), causal=True)
    flat = qkv.flatten(0, 1)
    for out in (
        flash.flash_attn_qkvpacked_func(qkv, 0.0, None, True),
        flash.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], causal=True),
        flash.flash_attn_varlen_qkvpacked_func(flat, ends, 7, causal=True),
        flash.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], ends, ends, 7, 7, causal=True),
    ):
        torch.testing.assert_close(out.view_as(expected), expected)


def test_dropout_follows_manual_seed_and_has_the_right_gradient():
    ends = cumulative([2, 3])

    def dropped(q, k, v, rate=0.4):
        torch.manual_seed(1)
        return flash.flash_attn_varlen_func(q, k, v, ends, ends, 3, 3, rate)

    inputs = tensors([5], [5])
    assert not torch.allclose(dropped(*inputs), dropped(*inputs, rate=0.0))
    assert torch.autograd.gradcheck(dropped, inputs, fast_mode=True)


def test_compiles_to_one_graph():
    def both(q, k, v, q_ends, k_ends):
        packed = flash.flash_attn_varlen_func(q, k, v, q_ends, k_ends, 9, 9, causal=True)
        return packed + flash.flash_attn_func(q[None], k[None], v[None], window_size=(2, 0))[0]

    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="eager")
    for queries, keys in ([3, 4], [5, 4]), ([1, 6, 4], [2, 6, 5]):
        arguments = *tensors([sum(queries)], [sum(keys)]), cumulative(queries), cumulative(keys)
        torch.testing.assert_close(compiled(*arguments), both(*arguments))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([3, 4])}, "cu_seqlens_q .* cumulative lengths"),
        ({"cu_seqlens_k": torch.tensor([0, 5, 3])}, "cu_seqlens_k .* cumulative lengths"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 8])}, "at most the 7 tokens"),
        ({"cu_seqlens_k": torch.tensor([0, 7])}, "2 sequences but cu_seqlens_k has 1"),
        ({"cu_seqlens_q": [0, 3, 7]}, "cu_seqlens_q is list"),
        ({"q": torch.zeros(1, 7, HEADS, SIZE)}, r"\(tokens, heads, head size\)"),
        ({"q": torch.zeros(7, 3, SIZE)}, "multiple"),
        ({"block_table": torch.zeros(2, 1)}, "block_table"),
        ({"alibi_slopes": torch.zeros(3, HEADS)}, "alibi_slopes"),
        ({"softcap": float("nan")}, "softcap"),
        ({"window_size": 4}, "window_size"),
        ({"return_attn_probs": True, "dropout_p": 0.1}, "return_attn_probs"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = dict(zip("qkv", tensors([7], [7]), strict=True), max_seqlen_q=4, max_seqlen_k=4)
    arguments |= {"cu_seqlens_q": cumulative([3, 4]), "cu_seqlens_k": cumulative([3, 4])}
    with pytest.raises((ValueError, TypeError), match=message):
        flash.flash_attn_varlen_func(**arguments | change)
