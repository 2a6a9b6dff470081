"""Processes that form a gloo group on loopback, and run functions of importable modules on request."""

import multiprocessing
import os
import socket
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import timedelta

import torch
from torch import distributed

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["attngrad.torch.distributed", "torch._dynamo", "torch.distributed.fsdp", "numba"])


@contextmanager
def world(size):
    """Yields `run(function, *arguments)`, which returns each rank's result, or the exception that it raised."""
    with ExitStack() as stack:
        store = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/store"
        ranks = [
            stack.enter_context(ProcessPoolExecutor(1, _CONTEXT, _join, (store, rank, size))) for rank in range(size)
        ]

        def run(function, *arguments):
            futures = [rank.submit(function, *arguments) for rank in ranks]
            return [future.exception() or future.result() for future in futures]

        yield run


def _join(store, rank, size):
    os.environ["GLOO_SOCKET_IFNAME"] = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", store, timedelta(minutes=3), size, rank)
