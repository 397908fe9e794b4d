"""Long tokenizing jobs, run away from the event loop."""

import asyncio
import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import PriorityQueue
from typing import TypeVar

from coordinator.tokenizer.prompt import TokenizeError

Result = TypeVar("Result")

YIELDED_SECONDS_PER_MIB = 10.0
"""A job lets smaller ones overtake it, if they come within this time for each MiB by which they are smaller."""


class JobThread:
    """A thread that runs tokenizing jobs from a bounded queue, small ones first; it starts with the first job."""

    def __init__(self, most_jobs: int) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")
        self._slots = threading.Semaphore(most_jobs)
        self._queue: PriorityQueue[tuple[float, int, Callable[[], None]]] = PriorityQueue()
        self._serials = itertools.count()

    async def run(self, job: Callable[[Callable[[], None]], Result], size_bytes: int = 0) -> Result:
        """The job calls its argument between stretches of work, which yields the GIL and ends it once cancelled."""
        if not self._slots.acquire(blocking=False):
            raise TokenizeError("too many long prompts are waiting to be tokenized")
        outcome: Future[Result] = Future()
        outcome.set_running_or_notify_cancel()
        cancelled = False

        def pause() -> None:
            if cancelled:
                raise TokenizeError("the request was cancelled")
            time.sleep(0)

        def work() -> None:
            try:
                try:
                    pause()
                    result = job(pause)
                finally:
                    # A cancelled job holds its body until the thread takes it from the queue, so it holds its slot too.
                    self._slots.release()
            except BaseException as error:
                if not cancelled:
                    outcome.set_exception(error)
            else:
                outcome.set_result(result)

        due = time.monotonic() + YIELDED_SECONDS_PER_MIB * size_bytes / (1 << 20)
        self._queue.put((due, next(self._serials), work))
        self._executor.submit(lambda: self._queue.get()[2]())
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            cancelled = True
