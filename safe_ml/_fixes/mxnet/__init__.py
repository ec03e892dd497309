"""Fixes for MXNet."""
