"""Supervised workers, and the transport of their results. Nothing here knows a framework."""
