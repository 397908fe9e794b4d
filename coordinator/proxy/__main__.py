"""Started by the supervisor, with the descriptors of the control link, its own listening sockets and its siblings'."""

import logging
import os
import signal
import socket
import sys

import uvloop

from coordinator.proxy.process import FrontEnd
from coordinator.tokenizer.backend import use_one_thread


async def _serve(kind: type[FrontEnd], *arguments: str) -> None:
    (control,), own, others = ([socket.socket(fileno=int(n)) for n in each.split(",") if n] for each in arguments)
    await kind(own, others).run(control)
    logging.shutdown()
    # Everything has been answered; a tokenizer still loading or encoding in a thread is not worth waiting for.
    os._exit(0)


def main(kind: type[FrontEnd]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    use_one_thread()
    uvloop.run(_serve(kind, *sys.argv[1:]))


if __name__ == "__main__":
    main(FrontEnd)
