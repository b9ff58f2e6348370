"""Attention over a KV cache whose keys are split among torch.distributed ranks.

Run it with `torchrun --standalone --nproc-per-node 3 split_cache_torch.py`.
"""

import functools

import torch
import torch.distributed as dist

import tvm_kernels as tk


def attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: torch.Tensor
) -> torch.Tensor:
    """`k` and `v` are this rank's run of every sequence's slots, and `lengths` count all ranks'."""
    own = (lengths - dist.get_rank() * k.shape[1]).clamp(0, k.shape[1])
    part = tk.decode_attention(q, k, v, None, own, return_lse=True)
    gathered = [[torch.empty_like(x) for _ in range(dist.get_world_size())] for x in part]
    for everyone, x in zip(gathered, part, strict=True):
        dist.all_gather(everyone, x)
    return functools.reduce(lambda a, b: tk.merge_attention(*a, *b), zip(*gathered, strict=True))[0]


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    device = f"cuda:{rank % torch.cuda.device_count()}" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    q, (k, v) = torch.randn(3, 8, 64).to(device), torch.randn(2, 3, 200 * ranks, 2, 64).to(device)
    lengths = torch.tensor([200 * ranks, 250, 7], device=device).clamp(max=200 * ranks)
    o = attend(q, k.chunk(ranks, dim=1)[rank], v.chunk(ranks, dim=1)[rank], lengths)
    torch.testing.assert_close(o, tk.decode_attention(q, k, v, None, lengths))
    if rank == 0:
        print(f"{ranks} parts on {device} give the attention over the whole cache")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
