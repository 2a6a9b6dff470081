"""Traced tensors: torch.compile, fake tensors, the meta device and dispatch modes."""

import subprocess
import sys

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import attngrad.torch


def inputs(queries=5, keys=7, batch=2, **kind):
    """q, k and v in the (B, L, H, D) memory order of a model, then a bias and sinks."""
    shapes = (batch, queries, 6, 8), (batch, keys, 3, 8), (batch, keys, 3, 4)
    qkv = [torch.randn(shape, **kind).transpose(1, 2) for shape in shapes]
    return [x.requires_grad_() for x in (*qkv, torch.randn(queries, keys, **kind), torch.randn(6, **kind))]


def with_options(q, k, v, bias, sinks):
    keys = k.shape[-2]
    return attngrad.attention(
        q,
        k,
        v,
        bias=bias,
        sinks=sinks,
        causal=True,
        window=(4, None),
        q_offset=keys - q.shape[-2],
        key_mask=torch.arange(keys, device=q.device) != 1,
        softcap=3.0,
        dropout=0.25,
        return_lse=True,
    )


def results_and_gradients(function, tensors):
    torch.manual_seed(0)
    results = function(*tensors)
    return *results, *torch.autograd.grad(results, tensors, [torch.randn_like(x) for x in results])


def test_one_graph_serves_every_length_with_dropout():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(with_options, backend=counter, fullgraph=True, dynamic=True)
    graphs = []
    for sizes in (5, 7, 2), (9, 13, 5), (11, 17, 7):
        tensors = inputs(*sizes)
        expected = results_and_gradients(with_options, tensors)
        torch.testing.assert_close(results_and_gradients(compiled, tensors), expected, rtol=0, atol=0)
        graphs.append(counter.frame_count)
    assert graphs[0] == graphs[-1]


def test_the_drop_in_compiles_and_draws_a_new_pattern_each_call():
    def attend(q, k, v):
        return attngrad.torch.scaled_dot_product_attention(q, k, v, dropout_p=0.5, is_causal=True, enable_gqa=True)

    compiled, qkv = torch.compile(attend, backend="aot_eager", fullgraph=True), inputs()[:3]
    torch.manual_seed(1)
    expected = attend(*qkv)
    torch.manual_seed(1)
    assert torch.equal(compiled(*qkv), expected)
    assert not torch.equal(compiled(*qkv), expected)


def test_a_new_seed_needs_no_new_graph():
    def attend(x, seed):
        return attngrad.attention(x, x, x, dropout=0.5, seed=seed)

    counter, x = CompileCounterWithBackend("eager"), torch.randn(5, 3)
    compiled = torch.compile(attend, backend=counter, fullgraph=True)
    for seed in range(2, 6):
        assert torch.equal(compiled(x, seed), attend(x, seed))
    assert counter.frame_count <= 2  # Dynamo first takes the seed for a constant


def test_forward_mode_compiles():
    def with_func(q, k, v):
        return torch.func.jvp(attngrad.attention, (q, k, v), (q, k, v))[1]

    def with_duals(q, k, v):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(attngrad.attention(*(forward_ad.make_dual(x, x) for x in (q, k, v)))).tangent

    qkv = [x.detach().contiguous() for x in inputs()[:3]]
    for function in with_func, with_duals:
        assert torch.equal(torch.compile(function, backend="aot_eager", fullgraph=True)(*qkv), with_func(*qkv))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_tensors_without_data_get_the_real_shapes_strides_and_dtypes(dtype):
    def described(**kind):
        tensors = inputs(dtype=dtype, **kind)
        results = with_options(*tensors)
        grads = torch.autograd.grad(results, tensors, [torch.ones_like(x) for x in results])
        return [(x.shape, x.stride(), x.dtype) for x in (*results, *grads)]

    real = described()
    assert described(device="meta") == real
    with FakeTensorMode():
        assert described() == real


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [lambda f, qkv: make_fx(f)(*qkv), lambda f, qkv: torch.jit.trace(f, qkv)])
def test_a_trace_of_real_tensors_records_the_kernel(trace):
    def attend(q, k, v):
        return attngrad.attention(q, k, v, scale=0.3)

    first, second = ([x.detach() for x in inputs()[:3]] for _ in range(2))
    assert torch.equal(trace(attend, first)(*second), attend(*second))


def test_eager_calls_do_not_load_the_compiler():
    script = (
        "import sys, torch, attngrad; x = torch.ones(3, 2, requires_grad=True);"
        "attngrad.attention(x, x, x, backend='reference').sum().backward(); assert 'torch._dynamo' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
