"""`kv-coordinator convert`: prints our YAML for Motor's user_config.json."""

import argparse
import json
import sys

import yaml

from coordinator.config.document import decode_text
from coordinator.config.errors import ConfigError
from coordinator.config.load import read_file
from coordinator.config.motor import Conversion, convert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="user_config.json", help="Motor's file; the YAML goes to standard output")


def run(args: argparse.Namespace) -> int:
    try:
        document = json.loads(decode_text(read_file(args.file), args.file), parse_int=_integer)
        if not isinstance(document, dict) or not any(key.startswith(("motor_", "kv_conductor")) for key in document):
            raise ConfigError(f"{args.file}:1: this is not Motor's user_config.json: it has no motor_* section")
        conversion = convert(document)
    except json.JSONDecodeError as error:
        raise ConfigError(f"{args.file}:{error.lineno}: not valid JSON: {error.msg}") from None
    except RecursionError:
        raise ConfigError(f"{args.file}:1: values are nested too deeply") from None
    print(_render(conversion), end="")
    if not sys.stdout.isatty():
        print(*_remarks(conversion), sep="\n", file=sys.stderr)
    return 0


def _integer(digits: str) -> float:
    """Python refuses an int of thousands of digits. As a float, it is reported like any other value out of range."""
    return int(digits) if len(digits) < 100 else float(digits)


def _render(conversion: Conversion) -> str:
    comments = "".join(f"# {line}\n" for line in _remarks(conversion))
    return f"{yaml.safe_dump(conversion.settings, sort_keys=False)}\n{comments}"


def _remarks(conversion: Conversion) -> list[str]:
    lines = [f"Note: {note}" for note in conversion.notes]
    lines += [f"Not carried over: {key}: {reason}" for key, reason in conversion.left_out.items()]
    # A line break in one of Motor's keys must not end a comment.
    return [line if line.isprintable() and line.isascii() else ascii(line) for line in lines]
