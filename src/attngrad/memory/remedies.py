"""The changes that would make a step fit, cheapest first."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from attngrad.memory.capacity import fit, largest, parse_capacity
from attngrad.memory.ledger import Ledger
from attngrad.memory.plan import Plan

_LOSS_CHUNK, _LORA_RANK, _MOST_DEVICES = 512, 16, 2**12


class Change(NamedTuple):
    options: dict[str, Any]
    cost: str


class Remedy(NamedTuple):
    options: dict[str, Any]  # those that differ from the ledger's
    costs: tuple[str, ...]
    ledger: Ledger  # with them


def remedies(ledger: Ledger, capacity: int | float | str) -> list[Remedy]:
    """Each change that is enough alone, and the cheapest sets of changes that are enough together."""
    search = _Search(ledger, parse_capacity(capacity))
    if search.fits([]):
        return []
    mild = [change for change in _mild_changes(ledger.plan) if search.helps(change)]
    drastic = [change for change in _drastic_changes(ledger.plan) if search.is_new(change)]
    found = [[change] for change in mild if search.fits([change])]
    if together := search.cheapest([], mild):
        found.append(together)
    for change in drastic:
        if chosen := search.cheapest([change], [one for one in mild if not one.options.keys() & {"zero", "optimizer"}]):
            if not search.fits(chosen[:-1]):  # or else the drastic change would be made for nothing
                found.append(chosen)
            if "lora_rank" in change.options:  # so there is no need to quantize as well
                break
    costs = [change.cost for change in mild + drastic]

    def dearest_first(changes: list[Change]) -> tuple[int, ...]:
        return tuple(sorted((costs.index(change.cost) for change in changes), reverse=True))

    distinct = {dearest_first(changes): changes for changes in found}
    return [search.remedy(distinct[rank]) for rank in sorted(distinct)]


def _mild_changes(plan: Plan) -> Iterator[Change]:
    """Those that train the same model on the same devices, in order of cost."""
    if plan.optimizer in ("adam", "adamw"):
        yield Change({"optimizer": "adamw-fused"}, "nothing for a fused update")
    if plan.attention != "fused":
        yield Change({"attention": "fused"}, "nothing for fused attention")
    if plan.tensor_parallel > 1:
        yield Change({"sequence_parallel": True}, "nothing for sequence parallelism")
    if not plan.loss_chunk and plan.batch * plan.length > _LOSS_CHUNK:
        yield Change({"loss_chunk": _LOSS_CHUNK}, "logits computed twice")
    for stage, cost in enumerate(("sharded optimizer state", "sharded gradients", "half as much traffic again"), 1):
        if plan.devices > 1 and stage > plan.zero:
            yield Change({"zero": stage}, cost)
    if plan.precision == "fp32":
        yield Change({"precision": "autocast"}, "products rounded to bfloat16")
    if plan.batch > 1:
        yield Change({"batch": 1, "accumulate": True}, "several smaller batches a step")
    if not plan.recompute:
        yield Change({"recompute": True}, "a second forward pass")
    if plan.optimizer.startswith("adam"):
        yield Change({"optimizer": "adam8bit"}, "moments rounded to 8 bits")


def _drastic_changes(plan: Plan) -> Iterator[Change]:
    if plan.devices < _MOST_DEVICES:
        yield Change({"zero": 3, "devices": _MOST_DEVICES}, "more devices")
    adapters: dict[str, Any] = {"lora_rank": plan.lora_rank or _LORA_RANK}
    if plan.precision in ("fp32", "autocast"):
        adapters["precision"] = "bf16"
    yield Change(adapters, "frozen weights in bfloat16, with adapters to train")
    yield Change(adapters | {"quantize": 4}, "frozen weights in 4 bits, with adapters to train")


class _Search:
    def __init__(self, ledger: Ledger, capacity: int) -> None:
        self.ledger, self.capacity = ledger, capacity

    def is_new(self, change: Change) -> bool:
        return any(value != getattr(self.ledger.plan, name) for name, value in change.options.items())

    def helps(self, change: Change) -> bool:
        try:
            changed = self.ledger.changed(**change.options)
        except ValueError:  # it does not apply to this model
            return False
        return changed.peak < self.ledger.peak or changed.saved < self.ledger.saved

    def fits(self, changes: Sequence[Change]) -> bool:
        try:
            plan = replace(self.ledger.plan, **_merged(changes))
            if self.ledger.model.state(plan).total > self.capacity:  # known without a trace
                return False
            return fit(self.ledger.model.ledger(plan), self.capacity).fits
        except ValueError:
            return False

    def cheapest(self, needed: list[Change], optional: list[Change]) -> list[Change]:
        """Make every change, then take back each that can be spared, the dearest first. Empty if all are too few."""
        if not self.fits(optional + needed):
            return []
        needed = [
            self._fewest_devices(change, optional) if "devices" in change.options else change for change in needed
        ]
        if self.fits(needed):
            return needed
        for change in reversed(optional):
            others = [one for one in optional if one is not change]
            optional = others if self.fits(others + needed) else optional
        return optional + needed

    def _fewest_devices(self, change: Change, others: list[Change]) -> Change:
        counts = (self.ledger.plan.devices * 2**doublings for doublings in range(1, _MOST_DEVICES.bit_length()))
        candidates = (change._replace(options=change.options | {"devices": count}) for count in counts)
        return next(candidate for candidate in candidates if self.fits([*others, candidate]))

    def remedy(self, changes: list[Change]) -> Remedy:
        options = _merged(changes)
        if "batch" in options:
            options["batch"] = largest(self.ledger.changed(**options), "batch", self.capacity)
        options = {name: value for name, value in options.items() if value != getattr(self.ledger.plan, name)}
        return Remedy(options, tuple(change.cost for change in changes), self.ledger.changed(**options))


def _merged(changes: Sequence[Change]) -> dict[str, Any]:
    return {name: value for change in changes for name, value in change.options.items()}
