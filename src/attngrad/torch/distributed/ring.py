"""The two passes on one rank: the fused kernel runs on one block of keys while the next is in flight."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from attngrad import backends
from attngrad.problem import Forward, Gradients, Problem
from attngrad.torch.distributed.schedule import Schedule, Span, Step, chunks
from attngrad.torch.distributed.transport import Exchange, Group, place
from attngrad.torch.passes import shared


class Block(NamedTuple):
    """A run of keys, with all that travels with them."""

    span: Span
    k: Tensor
    v: Tensor
    key_mask: Tensor | None
    key_ids: Tensor | None


class Ring:
    def __init__(self, backend: str, problem: Problem, schedule: Schedule, group: Group) -> None:
        """`problem` holds this rank's shards."""
        self.backend, self.problem, self.schedule, self.group = backend, problem, schedule, group
        self.rank = place(group)[0]
        self.wide = torch.promote_types(problem.q.dtype, torch.float32)

    def forward(self) -> tuple[Tensor, Tensor]:
        """The unrounded output, and each row's largest score and sum over the whole sequence."""
        q, sinks = self.problem.q, self.problem.sinks
        out = self._empty((*q.shape[:-1], self.problem.v.shape[-1])).zero_()
        statistics = self._empty((*q.shape[:-1], 2))
        # A row starts as if it had seen one key, the sink, whose value is zero.
        sink = out.new_tensor(-torch.inf) if sinks is None else sinks.to(self.wide)[..., None]
        statistics[..., 0] = largest = sink.clamp(min=torch.finfo(self.wide).min)
        statistics[..., 1] = (sink - largest).exp()

        exchange = Exchange(self.group)
        for _, blocks in self._visits(exchange):
            for block in blocks:
                for rows, piece in self._pieces(block):
                    self._forward_piece(piece, out[..., rows, :], statistics[..., rows, :])
            exchange.finish()
        return out, statistics

    def backward(self, out: Tensor, statistics: Tensor, dout: Tensor, dlse: Tensor | None) -> tuple[Tensor, ...]:
        """Unrounded dq, dk and dv. With whole rows' statistics, a block's gradients are its terms of the whole sums."""
        dq, dk, dv = (self._empty(x.shape).zero_() for x in self.problem[1:4])
        exchange = Exchange(self.group)
        returning: list[tuple[Tensor, Tensor]] = []  # a part of dk or dv, and another rank's term for it

        def collect() -> None:
            while returning:
                part, term = returning.pop()
                part += term

        for step, blocks in self._visits(exchange):
            terms = []
            for block in blocks:
                if step is None:
                    dkeys = [total[..., block.span.local, :] for total in (dk, dv)]
                else:
                    dkeys = [self._empty(x.shape).zero_() for x in (block.k, block.v)]
                    terms += dkeys
                for rows, piece in self._pieces(block):
                    saved = (x[..., rows, :] for x in (out, statistics, dout))
                    row_dlse = None if dlse is None else dlse[..., rows]
                    self._backward_piece(piece, (*saved, row_dlse), (dq[..., rows, :], *dkeys))
            exchange.finish()
            collect()
            if step is not None:  # these go out with the next keys, and arrive while the next step runs
                for term in terms:
                    exchange.send(term, step.owner)
                for part in (total[..., span.local, :] for span in step.lent for total in (dk, dv)):
                    returning.append((part, self._empty(part.shape)))
                    exchange.receive(returning[-1][1], step.borrower)
        exchange.start()
        exchange.finish()
        collect()
        return dq, dk, dv

    def _visits(self, exchange: Exchange) -> Iterator[tuple[Step | None, list[Block]]]:
        """Each step's blocks, after the rank's own. The exchange is running at each yield, and the caller ends it."""
        step, blocks = None, [self._own(span) for span in chunks(self.schedule.keys, self.rank, self.schedule.ranks)]
        for following in self.schedule.steps(self.rank):
            for span in following.lent:
                for tensor in self._own(span)[1:]:
                    exchange.send(tensor, following.borrower)
            arriving = [self._room_for(span) for span in following.borrowed]
            for block in arriving:
                for tensor in block[1:]:
                    exchange.receive(tensor, following.owner)
            exchange.start()
            yield step, blocks
            step, blocks = following, arriving
        exchange.start()
        yield step, blocks

    def _own(self, span: Span) -> Block:
        problem, keys = self.problem, span.local
        labels = (None if x is None else x[..., keys] for x in (problem.key_mask, problem.key_ids))
        return Block(span, problem.k[..., keys, :], problem.v[..., keys, :], *labels)

    def _room_for(self, span: Span) -> Block:
        problem = self.problem
        k, v = (x.new_empty((*x.shape[:-2], span.size, x.shape[-1])) for x in (problem.k, problem.v))
        labels = (
            None if x is None else x.new_empty((*x.shape[:-1], span.size)) for x in (problem.key_mask, problem.key_ids)
        )
        return Block(span, k, v, *labels)

    def _pieces(self, block: Block) -> Iterator[tuple[slice, Problem]]:
        """For each run of this rank's queries that can see the block: its rows, and the kernel's problem."""
        problem, keys = self.problem, block.span
        for queries in self.schedule.viewers(self.rank, keys):
            rows, offset = queries.local, problem.settings.q_offset + queries.start - keys.start
            piece = problem._replace(
                settings=problem.settings._replace(q_offset=offset, query_start=queries.start, key_start=keys.start),
                q=problem.q[..., rows, :],
                k=block.k,
                v=block.v,
                sinks=None,
                key_mask=block.key_mask,
                query_ids=None if problem.query_ids is None else problem.query_ids[..., rows],
                key_ids=block.key_ids,
            )
            yield rows, Problem(piece.settings, *shared(self.backend, piece[1:]))

    def _forward_piece(self, piece: Problem, out: Tensor, statistics: Tensor) -> None:
        """Attends to one block, and merges the result into the rows' by how much of their sums it holds."""
        new_out, new_statistics = self._empty(out.shape), self._empty(statistics.shape)
        results = Forward(*shared(self.backend, (new_out, None, new_statistics, None)))
        backends.load(self.backend).forward(piece, results)

        (old_largest, old_sum), (new_largest, new_sum) = statistics.unbind(-1), new_statistics.unbind(-1)
        largest = torch.maximum(old_largest, new_largest)
        new_sum = new_sum * (new_largest - largest).exp()
        total = old_sum * (old_largest - largest).exp() + new_sum
        out.lerp_(new_out, torch.where(total == 0, 0, new_sum / total)[..., None])
        statistics[..., 0], statistics[..., 1] = largest, total

    def _backward_piece(self, piece: Problem, inputs: tuple[Tensor | None, ...], totals: tuple[Tensor, ...]) -> None:
        terms = [self._empty(total.shape) for total in totals]
        out, statistics, dout, dlse = shared(self.backend, inputs)
        grads = Gradients(*shared(self.backend, terms))
        backends.load(self.backend).backward(piece, out, statistics, dout, dlse, grads)
        for total, term in zip(totals, terms, strict=True):
            total += term

    def _empty(self, shape: tuple[int, ...]) -> Tensor:
        return self.problem.q.new_empty(shape, dtype=self.wide)
