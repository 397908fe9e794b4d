"""Long tokenizing jobs, run away from the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from coordinator.tokenizer.prompt import TokenizeError

Result = TypeVar("Result")


class JobThread:
    """A thread that runs tokenizing jobs from a bounded queue; it starts with the first job."""

    def __init__(self, most_jobs: int) -> None:
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="tokenizer")
        self._slots = threading.Semaphore(most_jobs)

    async def run(self, job: Callable[[Callable[[], None]], Result]) -> Result:
        """The job calls its argument between stretches of work, which yields the GIL and ends it once cancelled."""
        if not self._slots.acquire(blocking=False):
            raise TokenizeError("too many long prompts are waiting to be tokenized")
        cancelled = False

        def pause() -> None:
            if cancelled:
                raise TokenizeError("the request was cancelled")
            time.sleep(0)

        def work() -> Result:
            try:
                pause()
                return job(pause)
            finally:
                self._slots.release()

        try:
            # A cancelled job holds its body until the thread takes it from the queue, so it holds its slot too.
            return await asyncio.shield(asyncio.get_running_loop().run_in_executor(self._executor, work))
        finally:
            cancelled = True
