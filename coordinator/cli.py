"""The `kv-coordinator` command. A subcommand is a module with `add_arguments(parser)` and `run(args) -> int`."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from coordinator.config.errors import ConfigError

COMMANDS = {
    "serve": ("coordinator.serve", "route requests to the engines"),
    "check": ("coordinator.config.check_cli", "validate the settings and exit"),
    "doctor": ("coordinator.doctor.cli", "test whether cache-aware routing works on a fleet, and say why not"),
    "demo": ("coordinator.demo.cli", "start a small fleet on this machine and route sample conversations"),
    "simulate": ("coordinator.simulate.cli", "replay a trace against a modelled fleet in virtual time"),
    "convert": ("coordinator.config.convert_cli", "turn MindIE-Motor's user_config.json into a config file"),
    "schema": ("coordinator.config.schema_cli", "print the config file's JSON Schema"),
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="kv-coordinator", description="Sends each LLM request to the data-parallel rank that holds its KV cache."
    )
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND")
    try:
        command = None
        for name, (module, summary) in COMMANDS.items():
            subparser = subparsers.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
            # Only the chosen command is imported: some load libraries that take seconds.
            if words[:1] == [name]:
                command = importlib.import_module(module)
                command.add_arguments(subparser)
        args = parser.parse_args(words)
        if command is not None:
            return int(command.run(args))
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    if args.version:
        from importlib.metadata import version

        print(f"kv-coordinator {version('kv-coordinator')}")
        return 0
    parser.print_help(sys.stderr)
    return 2
