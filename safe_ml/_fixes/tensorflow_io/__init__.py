"""Fixes for tensorflow-io."""
