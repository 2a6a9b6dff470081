"""Times one case beside the peers, and holds the result to its targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec

import numpy as np

from attngrad.bench import jobs
from attngrad.bench.groups import Entry
from attngrad.bench.timing import Job, interleaved, seconds_a_call

PEERS = {"torch": jobs.pytorch_routes, "jax": jobs.jax_routes, "numpy": jobs.numpy_routes}
_MATRIX_SIZE = 2048
_MATRIX_OPERATIONS = 2 * _MATRIX_SIZE**3


@dataclass(frozen=True)
class PeerTime:
    route: str
    seconds: float
    speedup: float  # its time over ours


@dataclass(frozen=True)
class Measurement:
    case: str
    seconds: float
    gflops: float
    peers: dict[str, PeerTime]
    limit_share: float | None  # of the matrix product's rate, where that is a target
    twin: str | None
    twin_cost: float | None  # our time an operation, over that in the twin case
    target: float | None  # the least speedup on PyTorch
    missed: list[str]


def installed_peers() -> list[str]:
    return [name for name in ("torch", "jax") if find_spec(name)] or ["numpy"]


def matrix_product_gflops(seconds: float = 1.0) -> float:
    """NumPy's rate on large float32 matrices, which is about all that the machine can do."""
    return _MATRIX_OPERATIONS / interleaved({"limit": _matrix_product()}, seconds).median("limit") / 1e9


def measure(entry: Entry, peers: Sequence[str], seconds: float = 1.0) -> Measurement:
    """Beside PyTorch, attngrad is called on tensors, through autograd; otherwise on NumPy arrays."""
    case = entry.case
    ours = jobs.ours_in_pytorch if "torch" in peers else jobs.ours_in_numpy
    contenders, routes = {"ours": ours(case)}, {}
    contenders["ours"]()  # a bad case is refused here, in our words and not a peer's
    for peer in peers:
        if offered := PEERS[peer](case):
            routes[peer] = _fastest(offered)
            contenders[peer] = offered[routes[peer]]
    if entry.twin:
        contenders["twin"] = ours(entry.twin)
    if entry.limit_share:
        contenders["limit"] = _matrix_product()
    timings = interleaved(contenders, seconds)

    times = {peer: PeerTime(route, timings.median(peer), timings.ratio(peer, "ours")) for peer, route in routes.items()}
    target, share, cost, missed = entry.speedup if "torch" in times else None, None, None, []
    if target and times["torch"].speedup < target:
        missed.append(f"{target:.3g}× PyTorch")
    if entry.limit_share:
        share = timings.ratio("limit", "ours") * case.operations / _MATRIX_OPERATIONS
        if share < entry.limit_share:
            missed.append(f"{entry.limit_share:.0%} of the limit")
    if entry.twin:
        cost = timings.ratio("ours", "twin") * entry.twin.operations / case.operations
        if entry.twin_cost and cost > entry.twin_cost:
            missed.append(f"{entry.twin_cost}× the twin's time")
    median, twin = timings.median("ours"), str(entry.twin) if entry.twin else None
    return Measurement(str(case), median, case.operations / median / 1e9, times, share, twin, cost, target, missed)


def _fastest(routes: dict[str, Job]) -> str:
    if len(routes) == 1:
        return next(iter(routes))
    return min(routes, key=lambda name: min(seconds_a_call(routes[name]) for _ in range(3)))


def _matrix_product() -> Job:
    a, b, out = np.random.default_rng(0).standard_normal((3, _MATRIX_SIZE, _MATRIX_SIZE), np.float32)
    return lambda: np.matmul(a, b, out=out)
