"""Started by the supervisor, with the descriptor of the control link as its argument."""

import logging
import os
import signal
import socket
import sys

import uvloop

from coordinator.proxy.process import FrontEnd


async def _serve(descriptor: int) -> None:
    await FrontEnd().run(socket.socket(fileno=descriptor))
    logging.shutdown()
    # Everything has been answered; a tokenizer still loading or encoding in a thread is not worth waiting for.
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    uvloop.run(_serve(int(sys.argv[1])))
