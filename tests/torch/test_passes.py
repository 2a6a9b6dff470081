import pytest
import torch

import attngrad


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_storage_stays_resizable(dtype):
    """FSDP frees a parameter by resizing its storage."""
    inputs = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(2, 3, 4)] * 3 + [(3, 3), (2,)]]
    out = attngrad.attention(*inputs[:3], bias=inputs[3], sinks=inputs[4])
    dout = torch.randn_like(out)
    for tensor in (*inputs, out, dout, *torch.autograd.grad(out, inputs, dout)):
        assert tensor.untyped_storage().resizable()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lazily_negated_and_lazily_zero_tensors(dtype):
    x = torch.randn(2, 3, 4, dtype=dtype, requires_grad=True)
    assert torch.equal(attngrad.attention(x, x, torch._neg_view(x)), attngrad.attention(x, x, -x))
    (gradient,) = torch.autograd.grad(attngrad.attention(x, x, x), x, torch._efficientzerotensor(x.shape, dtype=dtype))
    assert not gradient.any()
