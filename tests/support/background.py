"""The one event loop on which all stand-ins run, in a thread, so that plain and async tests can both use them."""

import asyncio
import functools
import inspect
import threading


@functools.cache
def _loop():
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="stand-ins", daemon=True).start()
    return loop


def on_loop(function):
    """Makes a function, async or not, a blocking call that runs on the stand-ins' loop."""

    async def run(*args, **kwargs):
        result = function(*args, **kwargs)
        return await result if inspect.isawaitable(result) else result

    @functools.wraps(function)
    def call(*args, **kwargs):
        return asyncio.run_coroutine_threadsafe(run(*args, **kwargs), _loop()).result(60)

    return call
