"""`kv-coordinator schema`: the config file's JSON Schema, for editors and CI."""

import argparse
import json
from typing import Any

import msgspec

from coordinator.config.schema import Config
from coordinator.config.units import units_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(args: argparse.Namespace) -> int:
    print(json.dumps(config_schema(), indent=2))
    return 0


def config_schema() -> dict[str, Any]:
    schema = msgspec.json.schema(Config)
    for section in schema["$defs"].values():
        for key, rule in section["properties"].items():
            options = rule.get("anyOf", [rule])
            if any("enum" in option or option.get("type") in ("integer", "number", "boolean") for option in options):
                options = [*options, {"$ref": "#/$defs/WithUnit"}] if units_of(key) else options
                default = {"default": rule.pop("default")} if "default" in rule else {}
                section["properties"][key] = {"anyOf": [*options, {"$ref": "#/$defs/FromEnvironment"}], **default}
    schema["$defs"]["FromEnvironment"] = {"type": "string", "pattern": r"\$\{[A-Za-z_][^}]*\}"}
    schema["$defs"]["WithUnit"] = {"type": "string", "pattern": r"^([0-9]+(\.[0-9]+)? ?[A-Za-z]+ ?)+$"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "kv-coordinator settings", **schema}
