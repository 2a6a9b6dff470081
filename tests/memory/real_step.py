"""Measures a real training step on the CPU, with nothing shared with the trace."""

import itertools
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile


class Measured(NamedTuple):
    saved: int
    peak: int


@contextmanager
def one_thread():
    """Kernels take scratch memory for each thread, which beside a tiny model would tie the peak to the machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@one_thread()
def measure(model, compute_loss, *, autocast=False, optimizer=torch.optim.AdamW, accumulate=False):
    """Saved bytes from autograd's hooks, and the peak of a second step from the allocator's own events."""
    model.train()
    trainer = optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
    own = [*model.parameters(), *model.buffers()]
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    def forward():
        with torch.autocast("cpu", enabled=autocast):
            return compute_loss()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = forward()
    for tensor in own:
        saved.pop(tensor.untyped_storage().data_ptr(), None)
    saved_bytes = sum(storage.nbytes() for storage in saved.values())
    saved.clear()
    loss.backward()
    trainer.step()
    trainer.zero_grad()

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(1 + accumulate):
            forward().backward()
        trainer.step()
        trainer.zero_grad()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    highest = max(itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
    moments = [tensor for state in trainer.state.values() for tensor in state.values() if tensor.ndim]
    return Measured(saved_bytes, highest + sum(tensor.nbytes for tensor in own + moments))
