"""Sequences laid end to end, described by their cumulative lengths."""

import torch
from torch import Tensor

from attngrad.torch.tracing import readable


def sequence_ids(name: str, cumulative: Tensor, tokens: int) -> Tensor:
    """The number of the sequence that holds each token. Tokens past the last sequence get the next number."""
    if not isinstance(cumulative, Tensor) or cumulative.dtype not in (torch.int32, torch.int64):
        came = cumulative.dtype if isinstance(cumulative, Tensor) else type(cumulative).__name__
        raise TypeError(f"{name} is {came}; expected a tensor of int32 or int64")
    if cumulative.ndim != 1 or cumulative.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(cumulative.shape)}; expected (sequences + 1,)")
    # On a GPU, reading them would stall every layer. Bad lengths give wrong ids there, but never a bad address.
    if cumulative.is_cpu and readable(cumulative):
        ends = cumulative.tolist()
        if ends[0] != 0 or ends[-1] > tokens or ends != sorted(ends):
            raise ValueError(
                f"{name} is {cumulative}; expected cumulative lengths, which rise from 0 to at most the {tokens} tokens"
            )
    return torch.searchsorted(cumulative[1:].contiguous(), torch.arange(tokens, device=cumulative.device), right=True)
