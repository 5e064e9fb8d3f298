"""Recognising a process that has run out of file descriptors."""

import errno
import os

from .._values.errors import ModelError

_REASONS = (os.strerror(errno.ENFILE), os.strerror(errno.EMFILE))


def out_of_descriptors(error: BaseException) -> ModelError | None:
    """The error to raise in place of this one, if that is its cause. Others may soon free some."""
    # By its text, since an extension module that cannot be opened gives an ImportError.
    for reason in _REASONS:
        if reason in str(error):
            return ModelError(
                f"The model cannot be reached, as no file descriptor is left: {reason}.",
                kind="network",
                next_action="Raise the limit on open files (`ulimit -n`), "
                "or run fewer turns at once with open_scheduler(max_turns=...).",
            )
    return None
