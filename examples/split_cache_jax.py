"""Attention over a KV cache whose keys are split among JAX devices.

With one device, try `JAX_NUM_CPU_DEVICES=4 JAX_PLATFORMS=cpu python split_cache_jax.py`.
"""

import functools

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

import tvm_kernels as tk


def attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array) -> jax.Array:
    """`k` and `v` are this device's run of every sequence's slots, and `lengths` count all."""
    own = (lengths - jax.lax.axis_index("keys") * k.shape[1]).clip(0, k.shape[1])
    gathered = jax.lax.all_gather(tk.decode_attention(q, k, v, None, own, return_lse=True), "keys")
    return functools.reduce(lambda a, b: tk.merge_attention(*a, *b), zip(*gathered, strict=True))[0]


def main() -> None:
    count, rng = jax.device_count(), np.random.default_rng(0)
    q = rng.standard_normal((3, 8, 64), np.float32)
    k, v = rng.standard_normal((2, 3, 200 * count, 2, 64), np.float32)
    lengths = np.array([200 * count, 150, 7], np.int32)
    whole, split = PartitionSpec(), PartitionSpec(None, "keys")
    sharded = jax.shard_map(
        attend,
        mesh=Mesh(jax.devices(), "keys"),
        in_specs=(whole, split, split, whole),
        out_specs=whole,
        check_vma=False,
    )
    np.testing.assert_allclose(
        jax.jit(sharded)(q, k, v, lengths), tk.decode_attention(q, k, v, None, lengths), atol=1e-5
    )
    print(f"{count} parts give the attention over the whole cache")


if __name__ == "__main__":
    main()
