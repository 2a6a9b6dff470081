"""Planted faults caught and false alarms raised, by check_gradients and by PyTorch's and JAX's checkers.

Run from the repository's root: python -m benchmarks.checker [--checks 1000]
"""

import argparse
import itertools
import warnings

import jax
import numpy as np
import torch
from jax.test_util import check_grads

from attngrad import check_gradients
from attngrad.cli.display import console, table
from tests.check.planted import FAULTS, FUNCTIONS, attention_backward, attention_forward, plant

SETTINGS = list(itertools.product((False, True), (np.float64, np.float32)))  # (large, dtype)


def gradcheck_passes(planted, seed, fast):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.inputs = {name: x.detach().numpy().copy() for name, x in zip(planted.inputs, tensors, strict=True)}
            return torch.from_numpy(planted.forward(**ctx.inputs))

        @staticmethod
        def backward(ctx, dout):
            return tuple(map(torch.tensor, planted.backward(dout.numpy(), **ctx.inputs).values()))

    torch.manual_seed(seed)
    tensors = [torch.tensor(x, requires_grad=True) for x in planted.inputs.values()]
    # On a mismatch the fast mode builds the full Jacobian, only to word its message.
    torch.autograd.gradcheck.__globals__["_run_slow_mode_and_get_error"] = lambda *_: ""
    return torch.autograd.gradcheck(Function.apply, tensors, fast_mode=fast, raise_exception=False)


def check_grads_passes(planted, seed):
    def named(arrays):
        return dict(zip(planted.inputs, map(np.asarray, arrays), strict=True))

    function = jax.custom_vjp(lambda *arrays: planted.forward(**named(arrays)))
    function.defvjp(
        lambda *arrays: (function(*arrays), arrays),
        lambda arrays, dout: tuple(planted.backward(np.asarray(dout), **named(arrays)).values()),
    )
    try:
        check_grads(function, tuple(planted.inputs.values()), order=1, modes=["rev"])
    except AssertionError:
        return False
    return True


CHECKERS = {
    "check_gradients": lambda planted, seed: check_gradients(*planted, seed=seed).ok,
    "gradcheck": lambda planted, seed: gradcheck_passes(planted, seed, fast=False),
    "gradcheck, fast": lambda planted, seed: gradcheck_passes(planted, seed, fast=True),
    "check_grads": check_grads_passes,
}


def alarms(problems, large):
    """For each checker, how many of the problems it rejects. A large Jacobian would take 7 GB."""
    return [
        "-" if large and name == "gradcheck" else str(sum(not passes(plant(*x), x[-1]) for x in problems))
        for name, passes in CHECKERS.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=1000, help="of correct code, over all four settings")
    checks = parser.parse_args().checks // len(SETTINGS)
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)

    caught = table(f"faults caught, of {len(FAULTS)}", *CHECKERS, "laid on the right input")
    false_alarms = table(f"false alarms, in {checks}", *CHECKERS)
    for large, dtype in SETTINGS:
        label = f"{'large' if large else 'small'}, {dtype.__name__}"
        placed = sum(check_gradients(*plant(*key, dtype, large)).wrong == FAULTS[key][0].split() for key in FAULTS)
        caught.add_row(label, *alarms([(*key, dtype, large, 0) for key in FAULTS], large), str(placed))
        correct = [(name, None, dtype, large, seed) for seed, name in zip(range(checks), itertools.cycle(FUNCTIONS))]
        false_alarms.add_row(label, *alarms(correct, large))
    console().print(caught, "", false_alarms, "", sep="\n")

    inputs = dict(zip("qkv", np.random.default_rng(0).normal(size=(3, 2, 4, 128, 64)).astype("f"), strict=True))
    for fault, factor in (None, 1), ("one row of dq lost", 1), ("one row of dq lost", 2), ("mask ignored", 2):
        report = check_gradients(  # doubled attention is not recognised, so its faults must be searched for
            lambda factor=factor, **inputs: factor * attention_forward(**inputs),
            inputs,
            lambda dout, fault=fault, factor=factor, **inputs: attention_backward(fault, factor * dout, **inputs),
        )
        print(f"(2, 4, 128, 64), {factor} × attention, {fault or 'correct'}: {report.forward_calls} forward calls")


if __name__ == "__main__":
    main()
