"""Train a small transformer on one long sequence that no rank holds whole, under DDP or FSDP2.

    torchrun --nproc-per-node 2 examples/train_distributed.py --wrap fsdp

Any number of ranks, and either wrapper, give the same losses.
"""

import argparse
import os
from datetime import timedelta

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional

from attngrad.torch.distributed import attention, shard

VOCABULARY, WIDTH, HEADS = 32, 64, 4


class Block(nn.Module):
    """Only attention looks across positions, so the rest of the block runs on a shard unchanged."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.mix = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
        self.sinks = nn.Parameter(torch.zeros(HEADS))
        self.register_buffer("slopes", 0.25 ** torch.arange(HEADS))

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(1, 2, 0, 3)  # (heads, L, head size)
        heads = attention(q, k, v, causal=True, alibi=self.slopes, sinks=self.sinks, dropout=0.1)
        x = x + self.mix(heads.transpose(0, 1).flatten(1))
        return x + self.mlp(x)


def train(wrap, length, steps, device):
    """Returns the loss of each step."""
    torch.manual_seed(0)  # the same model and data on every rank
    blocks = [Block(), Block()]
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY)).to(device)
    ranks = distributed.get_world_size()
    if wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        mesh = init_device_mesh(device, (ranks,))
        for module in *blocks, model:
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    # Each token is the one before plus 1 or 2. Targets are shifted first and sharded after.
    text = torch.randint(1, 3, (length + 1,)).cumsum(0).remainder(VOCABULARY).to(device)
    tokens, targets = shard(text[:-1], dim=0), shard(text[1:], dim=0)

    losses = []
    for step in range(1, steps + 1):
        loss = functional.cross_entropy(model(tokens), targets, reduction="sum") / length
        (loss * ranks).backward()  # the wrappers average the ranks' gradients, and these should add up
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        distributed.all_reduce(total)
        losses.append(total.item())
        if distributed.get_rank() == 0:
            print(f"step {step:3}  loss {losses[-1]:.5f}", flush=True)
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train on one long sequence, sharded across the ranks.")
    parser.add_argument("--wrap", choices=["ddp", "fsdp"], default="ddp")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    distributed.init_process_group("nccl" if arguments.device == "cuda" else "gloo", timeout=timedelta(minutes=5))
    train(**vars(arguments))
    distributed.destroy_process_group()
