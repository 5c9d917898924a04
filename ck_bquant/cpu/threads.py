"""Whether the kernels may run on torch's OpenMP threads."""

import os
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
"""Linux's PF_FORKNOEXEC."""


def _started_as_fork() -> bool:
    """Notices a fork from before this module was imported, which no handler saw."""
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    except (OSError, IndexError, ValueError):
        return False


def _note_fork() -> None:
    global _forked
    _forked = True


_forked = _started_as_fork()
os.register_at_fork(after_in_child=_note_fork)


def can_borrow_openmp() -> bool:
    """False in a forked child, where OpenMP would wait for ever on workers that stayed with the parent."""
    return not _forked
