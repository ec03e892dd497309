"""Tests of keras-graph-leak, generator-leak and keras-workers."""
