"""`kv-coordinator serve`."""

import argparse
import logging
import signal

import uvloop

from coordinator.config.flags import add_config_arguments, config_from_args
from coordinator.process.file_limit import raise_file_limit
from coordinator.process.logs import configure_logging
from coordinator.serve import PROCESS_NAME, Service
from coordinator.supervisor.ports import PortError, claim_ports

log = logging.getLogger(__name__)

FEW_OPEN_FILES = 8192


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # Until the service handles it, a reload has nothing to do and must not end the process.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    config = config_from_args(args)
    configure_logging(PROCESS_NAME, config.logging)
    if (limit := raise_file_limit()) < FEW_OPEN_FILES:
        log.warning("only %d files may be open, and each request takes two; raise the hard limit (ulimit -Hn)", limit)
    try:
        claim = claim_ports(config)
    except PortError as error:
        log.error("%s", error)
        return 1
    return uvloop.run(Service(config, claim, lambda: config_from_args(args)).run())
