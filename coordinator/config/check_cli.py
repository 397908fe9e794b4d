"""`kv-coordinator check`: validates settings without contacting anything."""

import argparse

from coordinator.config.errors import ConfigError
from coordinator.config.flags import add_config_arguments, config_from_args


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.config or args.engine or args.prefill or args.decode):
        raise ConfigError("nothing to check; give --config FILE")
    config = config_from_args(args)
    instances = sum(len(model.instances) for model in config.models)
    print(f"{args.config or 'flags'}: ok (models: {len(config.models)}, instances: {instances})")
    return 0
