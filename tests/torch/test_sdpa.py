"""The drop-in means what PyTorch's function means, and `patch` brings existing models to it."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import attngrad.torch
from attngrad.torch import scaled_dot_product_attention as ours

theirs = torch._C._nn.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def seeded_and_unpatched():
    torch.manual_seed(0)
    yield
    attngrad.torch.unpatch()


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def inputs(q=(2, 3), k=None, v=None, dtype=torch.float32):
    k = q if k is None else k
    return leaf(*q, 5, 8, dtype=dtype), leaf(*k, 7, 8, dtype=dtype), leaf(*(k if v is None else v), 7, 4, dtype=dtype)


def with_gradients(out, leaves):
    dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out.dtype)
    return out, *torch.autograd.grad(out, [x for x in leaves if x.requires_grad], dout)


def used_our_kernel(out):
    nodes, seen = [out.grad_fn], set()
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes.extend(earlier for earlier, _ in node.next_functions)
    return any(node.name() == "AttentionBackward" for node in seen)


def assert_same_meaning(*tensors, **options):
    out = ours(*tensors, **options)
    assert used_our_kernel(out)
    assert_close(with_gradients(out, tensors), with_gradients(theirs(*tensors, **options), tensors))


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "leading",
    [
        [()],
        [(3,)],
        [(2, 3)],
        [(2, 4, 3)],
        [(2, 3), (1, 3)],
        [(2, 3), (2, 1)],
        [(2, 1), (1, 3)],
        [(1, 1), (2, 1), (1, 3)],
        [(2, 3), ()],
        [(), (2, 3)],
        [(2, 1, 3), (4, 3), (3,)],
        [(0, 3)],
    ],
    ids=str,
)
def test_batches_and_heads_broadcast(leading, is_causal):
    assert_same_meaning(*inputs(*leading), is_causal=is_causal, scale=0.3)


@pytest.mark.parametrize(
    "leading", [[(2, 6), (2, 2)], [(2, 6), (1, 3)], [(6,), (1,)], [(2, 6), (2, 2), (2, 3)]], ids=str
)
def test_grouped_heads(leading):
    assert_same_meaning(*inputs(*leading), enable_gqa=True)


@pytest.mark.parametrize("shape", [(5, 7), (1, 7), (3, 5, 7), (2, 1, 1, 7), (1, 3, 5, 1), (2, 3, 5, 7)], ids=str)
def test_masks_broadcast_from_the_right(shape):
    assert_same_meaning(*inputs(), torch.rand(shape) < 0.6)
    assert_same_meaning(*inputs(), leaf(*shape))


def test_only_the_bias_needs_a_gradient():
    assert_same_meaning(*(x.detach() for x in inputs()), leaf(3, 5, 7))


def test_only_one_input_needs_a_gradient():
    for index in range(3):
        assert_same_meaning(*(x if place == index else x.detach() for place, x in enumerate(inputs())))


def test_a_gradient_of_stride_zero():
    tensors = inputs()
    assert_close(*(torch.autograd.grad(attend(*tensors).sum(), tensors) for attend in (ours, theirs)))


@pytest.mark.parametrize("patched", [False, True])
@pytest.mark.parametrize("alignment", [causal_upper_left, causal_lower_right])
def test_a_causal_bias_sets_the_alignment(alignment, patched):
    tensors = inputs()
    expected = theirs(*tensors, alignment(5, 7))
    if patched:
        attngrad.torch.patch()
    assert_close(ours(*tensors, alignment(5, 7)), expected)
    assert used_our_kernel(ours(*tensors, alignment(5, 7)))
    assert_close(ours(*(x.as_subclass(Marked) for x in tensors), alignment(5, 7)).as_subclass(torch.Tensor), expected)


class Marked(torch.Tensor):
    pass


def test_autocast_gives_pytorchs_dtypes():
    q, k, v = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        outs = [attend(q, k.bfloat16(), v, torch.zeros(5, 7)) for attend in (ours, theirs)]
    assert_close(*(with_gradients(out, (q, k, v)) for out in outs), atol=0.03, rtol=0.03)


def test_dropout_follows_manual_seed_and_is_recomputed_alike_under_checkpointing():
    tensors = inputs()

    def seeded(attend):
        torch.manual_seed(3)
        return with_gradients(attend(*tensors, dropout_p=0.5), tensors)

    def checkpointed(*tensors, **options):
        return checkpoint(ours, *tensors, **options, use_reentrant=False)

    first = seeded(ours)
    assert not torch.equal(ours(*tensors, dropout_p=0.5), first[0])
    assert_close(seeded(checkpointed), first, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_what_is_not_served_goes_to_pytorch():
    rows = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    attngrad.torch.patch()
    assert_close(ours(nested, nested, nested)[1], theirs(*[rows[1].transpose(0, 1)] * 3))
    assert ours(leaf(5, 8), leaf(7, 8), leaf(7, 0)).shape == (5, 0)
    with pytest.raises(RuntimeError, match="attn_mask"):
        ours(*inputs(), torch.ones(5, 7, dtype=torch.int64))
    with pytest.raises(TypeError, match="'key'"):
        ours(leaf(5, 8), None, leaf(7, 8))


@pytest.mark.parametrize(
    ("leading", "message"), [([(2, 6), (2, 2)], "enable_gqa=True"), ([(2, 3), (4, 3)], "do not broadcast")]
)
def test_shapes_that_pytorch_refuses_are_refused(leading, message):
    with pytest.raises(RuntimeError):
        theirs(*inputs(*leading))
    with pytest.raises(ValueError, match=message):
        ours(*inputs(*leading))


def test_patching_twice_is_undone_at_once():
    attngrad.torch.patch()
    attngrad.torch.patch()
    assert functional.scaled_dot_product_attention is ours
    attngrad.torch.unpatch()
    assert functional.scaled_dot_product_attention is theirs


PADDING = torch.arange(7) >= torch.tensor([[7], [4]])
FUTURE = torch.ones(7, 7, dtype=torch.bool).triu(1)
SIZES = {"dim_feedforward": 16, "dropout": 0.0, "batch_first": True}


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (
            lambda: nn.MultiheadAttention(12, 3, batch_first=True),
            lambda layer, x: layer(x[:, :5], x, x, key_padding_mask=PADDING, need_weights=False)[0],
        ),
        (lambda: nn.TransformerEncoderLayer(12, 3, **SIZES), lambda layer, x: layer(x, FUTURE, is_causal=True)),
        (
            lambda: nn.TransformerDecoderLayer(12, 3, **SIZES),
            lambda layer, x: layer(x, x.flip(1), tgt_mask=FUTURE, memory_key_padding_mask=PADDING),
        ),
    ],
    ids=["MultiheadAttention", "encoder", "decoder"],
)
def test_patch_reaches_pytorchs_layers(make, call):
    layer, x = make(), leaf(2, 7, 12)
    before = call(layer, x)
    attngrad.torch.patch()
    after = call(layer, x)
    assert (used_our_kernel(before), used_our_kernel(after)) == (False, True)
    assert_close(*(with_gradients(out, [x, *layer.parameters()]) for out in (after, before)))


class Attends(nn.Module):
    def forward(self, x):
        return functional.scaled_dot_product_attention(x, x[:1], x[:1], is_causal=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: torch.jit.script(model),
        lambda model, x: torch.jit.trace(model, x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: torch.compile(model, fullgraph=True, backend="eager"),
    ],
    ids=["script", "trace", "fx", "export", "compile"],
)
def test_a_patched_model_can_still_be_captured(capture):
    x = torch.randn(2, 3, 5, 8)
    expected = Attends()(x)
    attngrad.torch.patch()
    assert_close(capture(Attends(), x)(x), expected)


def test_habits_that_pytorch_allows():
    q = leaf(2, 5, 3, 8).transpose(1, 2)
    assert_close(ours(q, q, q, dropout_p=False), theirs(q, q, q))
    assert_close(ours(q[0], q[0], q[0]).view(15, 8), theirs(q[0], q[0], q[0]).view(15, 8))
    with torch.inference_mode():
        mask = torch.ones(5, 5, dtype=torch.bool).tril()
    assert_close(*(torch.autograd.grad(f(q, q, q, mask).square().sum(), q) for f in (ours, theirs)))
