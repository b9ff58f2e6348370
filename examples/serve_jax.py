"""The engine of serve.py with its decode step in JAX, under `jit`, on donated caches."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import serve
import torch

import tvm_kernels as tk


def to_jax(tensor: torch.Tensor) -> jax.Array:
    dtype = str(tensor.dtype).removeprefix("torch.").replace("int64", "int32")
    return jnp.array(
        (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True), dtype
    )


append_kv = jax.jit(tk.append_kv, donate_argnums=(0, 1))


class JaxEngine(serve.Engine):
    def prepare_decode(self) -> Callable[[torch.Tensor], Any]:
        self.weights, self.caches = jax.tree.map(to_jax, (self.weights, self.caches))
        step = jax.jit(
            functools.partial(serve.decode_step, self.model.config.rms_norm_eps), donate_argnums=1
        )

        def decode(state: torch.Tensor) -> jax.Array:
            with jax.default_matmul_precision("highest"):
                logits, self.caches = step(self.weights, self.caches, to_jax(state))
            return logits

        return decode

    def store(self, layer: int, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        self.caches[layer] = list(append_kv(*self.caches[layer], *map(to_jax, (k, v, slots))))


if __name__ == "__main__":
    serve.main(JaxEngine, "cpu")
