"""The limit on open files. Each open request takes two, and each rank's event stream four."""

import resource

WANTED_OPEN_FILES = 1 << 20


def raise_file_limit() -> int:
    """Returns how many files may now be open. Children inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return WANTED_OPEN_FILES
    wanted = WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, WANTED_OPEN_FILES)
    while wanted > soft:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
        except (OSError, ValueError):
            wanted //= 2
        else:
            return wanted
    return soft
