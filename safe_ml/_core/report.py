"""The two ways in which the library speaks. A healthy run uses neither."""

from __future__ import annotations

import warnings


def log(message: str) -> None:
    """Record a recovery, as one line on the ``safe_ml`` logger."""
    import logging  # Costs several milliseconds, which a healthy run need not pay.

    logging.getLogger("safe_ml").warning("safe_ml: %s", message)


def warn(message: str) -> None:
    """Tell the user about something that they have to mend."""
    try:
        warnings.warn(f"safe_ml: {message}", RuntimeWarning, stacklevel=2)
    except RuntimeWarning:
        # Under -W error the exception would break the import or call that the fix sits in.
        log(message)
