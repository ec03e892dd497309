"""Whether TensorFlow has started its thread pools. Asking imports nothing and starts nothing."""

from __future__ import annotations

import sys


def has_started() -> bool:
    context = getattr(sys.modules.get("tensorflow.python.eager.context"), "_context", None)
    return getattr(context, "_context_handle", None) is not None or has_made_a_session()


def has_made_a_session() -> bool:
    session = sys.modules.get("tensorflow.python.client.session")
    counter = getattr(session, "_python_session_create_counter", None)
    return bool(counter and counter.get_cell().value())
