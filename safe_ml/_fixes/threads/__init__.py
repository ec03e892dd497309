"""The thread budget, which spans TensorFlow, JAX and the numerical libraries."""
