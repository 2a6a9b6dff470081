"""Time and peak memory of sharded attention, forward plus backward, beside one process on the whole sequence.

OMP_NUM_THREADS=1 torchrun --nproc-per-node 2 benchmarks/distributed.py
"""

import argparse
import itertools
import statistics
import time

import torch
from torch import distributed
from torch.profiler import ProfilerActivity, profile

import attngrad
from attngrad.bench import cpu_name
from attngrad.torch.distributed import attention, shard

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--length", type=int, default=16_384)
parser.add_argument("--heads", type=int, default=4)
parser.add_argument("--rounds", type=int, default=5, help="of timing; 0 measures only memory")
arguments = parser.parse_args()
distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
whole = torch.randn(4, 1, arguments.heads, arguments.length, 64)
shards = shard(whole)


def passes(attend, tensors):
    *inputs, dout = tensors
    torch.autograd.grad(attend(*(x.requires_grad_() for x in inputs), causal=True), inputs, dout)


def alone():
    if rank == 0:
        passes(attngrad.attention, whole)


def together():
    passes(attention, shards)


def seconds(job):
    distributed.barrier()
    start = time.perf_counter()
    job()
    distributed.barrier()
    return time.perf_counter() - start


def peak_bytes(job, inputs):
    """The inputs, and the most that the job holds in tensors at one time."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [event.nbytes() for event in events if event.name() == "[memory]"]
    peak = torch.tensor(inputs.nbytes + max(itertools.accumulate(changes), default=0))
    distributed.all_reduce(peak, distributed.ReduceOp.MAX)
    return peak.item()


peaks = peak_bytes(alone, whole), peak_bytes(together, shards)
rounds = [(seconds(alone), seconds(together)) for _ in range(arguments.rounds)]
if rank == 0:
    print(f"1×{arguments.heads}×{arguments.length}×64 causal, {torch.get_num_threads()} thread a rank, {cpu_name()}")
    print(f"peak memory: one process {peaks[0] / 1e6:.1f} MB, each of {ranks} ranks at most {peaks[1] / 1e6:.1f} MB")
    if rounds:
        one, many = map(statistics.median, zip(*rounds, strict=True))
        speedup = statistics.median(first / second for first, second in rounds)
        print(f"time: one process {one:.3f} s, {ranks} ranks {many:.3f} s ({speedup:.2f}×)")
distributed.destroy_process_group()
