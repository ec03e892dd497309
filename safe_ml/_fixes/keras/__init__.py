"""Fixes for Keras."""
