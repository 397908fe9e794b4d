import time

PATIENCE_SECONDS = 3
"""For a timeout that a test means to run out: a pause of a loaded machine must not trip it anywhere else."""


def eventually(condition, timeout_seconds=30.0, interval_seconds=0.03):
    """Polls until `condition()` is true, and returns its value. An AssertionError from it means "not yet"."""
    deadline = time.monotonic() + timeout_seconds
    while True:
        late = time.monotonic() > deadline
        try:
            if value := condition():
                return value
        except AssertionError:
            if late:
                raise
        assert not late, f"still false after {timeout_seconds} s"
        time.sleep(interval_seconds)
