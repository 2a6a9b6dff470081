"""Which positions each rank holds, and which keys travel where. Every rank works all of this out alike.

The sequence is cut into 2 · ranks chunks, and rank r holds the r-th from each end. An early query sees few keys and
a late one many, so causal work comes out even. In round s a rank works on the keys of the rank s places before it on
the ring. They come straight from their owner, so keys that a rank cannot see are not sent to it.
"""

from typing import NamedTuple

from attngrad.problem import Settings

# A round is cut into steps, so that the keys in flight are a small part of a shard. Each block costs a pass over
# the queries, which takes a twentieth of the time at 1,024 keys and a tenth at 512.
_MIN_STEPS, _MAX_STEPS, _BLOCK_KEYS = 4, 16, 1024


class Span(NamedTuple):
    """Neighbouring positions on one rank."""

    start: int  # in the whole sequence
    local_start: int  # in the rank's shard
    size: int

    @property
    def local(self) -> slice:
        return slice(self.local_start, self.local_start + self.size)

    def cut(self, first: int, end: int) -> "Span":
        """What lies from `first` to `end` of this span, counted from its start."""
        first, end = max(first, 0), min(end, self.size)
        return Span(self.start + first, self.local_start + first, max(end - first, 0))

    def part(self, index: int, parts: int) -> "Span":
        return self.cut(self.size * index // parts, self.size * (index + 1) // parts)


def chunks(length: int, rank: int, ranks: int) -> tuple[Span, Span]:
    """A rank's two chunks. The first chunks take the remainder, one each, so shards differ in size by at most one."""
    size, remainder = divmod(length, 2 * ranks)

    def chunk(index: int, local_start: int) -> Span:
        return Span(index * size + min(index, remainder), local_start, size + (index < remainder))

    early = chunk(rank, 0)
    return early, chunk(2 * ranks - 1 - rank, early.size)


def shard_lengths(length: int, ranks: int) -> list[int]:
    return [sum(chunk.size for chunk in chunks(length, rank, ranks)) for rank in range(ranks)]


class Step(NamedTuple):
    """What one rank lends and borrows at one time."""

    borrower: int
    lent: list[Span]
    owner: int
    borrowed: list[Span]


class Schedule(NamedTuple):
    settings: Settings
    queries: int  # in the whole sequence
    keys: int
    ranks: int

    def viewers(self, rank: int, keys: Span) -> list[Span]:
        """Those of a rank's queries whose position lets them see some of these keys."""
        left, right, spans = self.settings.left, self.settings.right, []
        for chunk in chunks(self.queries, rank, self.ranks):
            level = keys.start - self.settings.q_offset - chunk.start  # the query that stands at the first key
            first = 0 if right is None else level - right
            spans.append(chunk.cut(first, chunk.size if left is None else level + keys.size + left))
        return [span for span in spans if span.size and keys.size]

    def steps(self, rank: int) -> list[Step]:
        """The rounds after a rank's own keys. A step has a part of both chunks, which keeps its causal work even."""
        parts = min(max(self.keys // (2 * self.ranks * _BLOCK_KEYS), _MIN_STEPS), _MAX_STEPS)

        def blocks(owner: int, borrower: int, index: int) -> list[Span]:
            spans = (chunk.part(index, parts) for chunk in chunks(self.keys, owner, self.ranks))
            return [span for span in spans if self.viewers(borrower, span)]

        steps = []
        for distance in range(1, self.ranks):
            after, before = (rank + distance) % self.ranks, (rank - distance) % self.ranks
            steps += [Step(after, blocks(rank, after, i), before, blocks(before, rank, i)) for i in range(parts)]
        return steps
