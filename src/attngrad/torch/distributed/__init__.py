"""Attention over a sequence that is sharded across the ranks of a `torch.distributed` group."""

from attngrad.torch.distributed.function import attention
from attngrad.torch.distributed.sharding import shard, unshard

__all__ = ["attention", "shard", "unshard"]
