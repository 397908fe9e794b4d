"""The flags that `serve`, `check` and `doctor` share. Each stands for a key of the file, and wins over it."""

import argparse
import os
from pathlib import Path
from typing import get_args

from coordinator.config.document import Node, read_document
from coordinator.config.errors import ConfigError
from coordinator.config.load import checked_config, read_file
from coordinator.config.reload import refuse_lost_fleet
from coordinator.config.schema import Config, Policy

_INSTANCE_FLAGS = {
    "--engine": "an engine's base URL; repeat it for each engine",
    "--prefill": "a prefill engine's base URL; may be repeated",
    "--decode": "a decode engine's base URL; may be repeated",
}
_MODEL_FLAGS = {
    "--model": ("name", "NAME", "what clients send as the model (default: what each engine serves)"),
    "--tokenizer": ("tokenizer", "NAME_OR_DIR", "a hub name or a folder (default: what the engine loaded)"),
}
_SECTION_FLAGS = {
    "--host": ("listen", "host", "the address on which clients connect (default: 127.0.0.1)"),
    "--port": ("listen", "port", "the inference port (default: 8080)"),
    "--processes": ("listen", "processes", "front ends that share the inference port (default: 1)"),
    "--drain-delay-seconds": ("listen", "drain_delay_seconds", "how long to go on serving after SIGTERM (default: 0)"),
    "--admin-port": ("admin", "port", "the port for metrics, probes and the admin API (default: 8081)"),
    "--policy": ("scheduler", "policy", f"{', '.join(get_args(Policy))} (default: the first)"),
    "--log-level": ("logging", "level", "debug, info, warning or error (default: info)"),
    "--log-format": ("logging", "format", "text or json (default: text)"),
}


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a YAML file of settings; flags win over it")
    for flag, description in _INSTANCE_FLAGS.items():
        parser.add_argument(flag, metavar="URL", action="extend", nargs="+", default=[], help=description)
    for flag, (_, metavar, description) in _MODEL_FLAGS.items():
        parser.add_argument(flag, metavar=metavar, help=description)
    for flag, (_, key, description) in _SECTION_FLAGS.items():
        parser.add_argument(flag, metavar=key.upper(), help=description)


def config_from_args(args: argparse.Namespace, running: Config | None = None) -> Config:
    """Reads the file afresh on each call. Raises ConfigError, which the command line turns into exit status 2.

    `running` is the config that this one is to replace, in a reload.
    """
    given = {f"--{name.replace('_', '-')}": value for name, value in vars(args).items() if value is not None}
    root, folder = Node({}, "flags"), Path.cwd()
    if args.config is not None:
        root = read_document(read_file(args.config), args.config, os.environ)
        folder = Path(args.config).absolute().parent
    for flag, (section, key, _) in _SECTION_FLAGS.items():
        if flag in given:
            _entries(_child(root, section, flag))[key] = Node(given[flag], flag)
    for flag, (key, _, _) in _MODEL_FLAGS.items():
        if flag in given:
            _entries(_only_model(root, flag))[key] = Node(given[flag], flag)
    for flag in _INSTANCE_FLAGS:
        role = {} if flag == "--engine" else {"role": Node(flag[2:], flag)}
        for url in given[flag]:
            _items(_child(_only_model(root, flag), "instances", flag)).append(
                Node({"url": Node(url, flag)} | role, flag)
            )
    config = checked_config(root, folder)
    if running is not None:
        refuse_lost_fleet(running, config, root)
    return config


def _only_model(root: Node, flag: str) -> Node:
    models = _items(_child(root, "models", flag))
    if len(models) > 1:
        raise ConfigError(f"{flag}: the file has {len(models)} models, so it is unclear which is meant; edit the file")
    if not models:
        models.append(Node({}, flag))
    return models[0]


def _child(node: Node, key: str, flag: str) -> Node:
    return _entries(node).setdefault(key, Node(None, flag))


# A node of the wrong shape is left as it is, for the binder to report.


def _entries(node: Node) -> dict[str, Node]:
    if node.value is None:
        node.value = {}
    return node.value if isinstance(node.value, dict) else {}


def _items(node: Node) -> list[Node]:
    if node.value is None:
        node.value = []
    return node.value if isinstance(node.value, list) else []
