"""The engine of serve.py with its step in JAX, under `jit`, on donated caches."""

from typing import Any

import jax
import jax.numpy as jnp
import serve
import torch

next_tokens = jax.jit(serve.next_tokens, static_argnames=("eps", "is_invariant"), donate_argnums=1)


class JaxEngine(serve.Engine):
    def array(self, values: Any) -> jax.Array:
        tensor = torch.as_tensor(values)
        dtype = str(tensor.dtype).removeprefix("torch.")
        # NumPy has no bfloat16.
        return jnp.array(
            (tensor.float() if dtype == "bfloat16" else tensor).numpy(force=True), dtype
        )

    def launch(self, batch: serve.Batch) -> jax.Array:
        tokens, self.caches = next_tokens(self.weights, self.caches, batch, **self.options)
        return tokens


if __name__ == "__main__":
    serve.main(JaxEngine, "cpu")
