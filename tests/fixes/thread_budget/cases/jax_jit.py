"""XLA sizes several pools from the visible CPUs."""

import jax
import jax.numpy as jnp

assert float(jax.jit(lambda a: jnp.tanh(a @ a).sum())(jnp.ones((512, 512)))) == 512 * 512
print("DONE")
