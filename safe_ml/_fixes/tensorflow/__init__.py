"""Fixes for TensorFlow."""
