"""Lists the public surface as facts, one a line. surface.txt holds what these functions gave for the first release."""

import argparse
import ast
import contextlib
import importlib
import json
from pathlib import Path
from unittest import mock

import httpx
import msgspec
import yaml
from msgspec import inspect
from prometheus_client.parser import text_string_to_metric_families

import coordinator
from coordinator.config.schema import Config

ROOT = Path(coordinator.__file__).parents[1]
CHART = ROOT / "deploy" / "helm" / "kv-coordinator"
PROGRAMS = {
    "kv-coordinator": "coordinator.cli",
    "kv-conductor": "coordinator.conductor.cli",
    "npu-worker": "engine_adapters.npu_worker.cli",
}
SUBCOMMANDS = ("serve", "check", "doctor", "demo", "simulate", "convert", "schema")


class _ParserBuilt(BaseException):
    pass


def _parser(program, *words):
    def stop(parser, *_):
        raise _ParserBuilt(parser)

    try:
        with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
            importlib.import_module(PROGRAMS[program]).main(list(words))
    except _ParserBuilt as built:
        parser = built.args[0]
    for word in words:
        parser = next(each for each in parser._actions if isinstance(each, argparse._SubParsersAction)).choices[word]
    return parser


def flags():
    for command in [*([program] for program in PROGRAMS), *(["kv-coordinator", name] for name in SUBCOMMANDS)]:
        for action in _parser(*command)._actions:
            for name in action.option_strings or [action.metavar]:
                flag = f"{' '.join(command)} {name}"
                yield flag
                yield from [] if action.required else [f"{flag} is optional"]
                yield from (f"{flag} takes {choice}" for choice in action.choices or ())


def config_keys(kind=None, path=""):
    kind = kind or inspect.type_info(Config)
    if isinstance(kind, inspect.StructType):
        for field in kind.fields:
            key = f"{path}.{field.name}".lstrip(".")
            yield key
            if not field.required and not isinstance(field.type, inspect.StructType):
                default = field.default_factory() if field.default is msgspec.NODEFAULT else field.default
                yield f"{key} defaults to {json.dumps(default)}"
            yield from config_keys(field.type, key)
    elif isinstance(kind, inspect.LiteralType):
        yield from (f"{path} takes {value}" for value in kind.values)
    elif isinstance(kind, inspect.VarTupleType):
        yield from config_keys(kind.item_type, f"{path}[]")
    elif isinstance(kind, inspect.UnionType):
        for option in kind.types:
            yield from config_keys(option, path)


def key_paths(document, path=""):
    """Every key of a JSON document, with the keys that lead to it."""
    if isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}"
            yield from key_paths(value, f"{path}.{key}")
    elif isinstance(document, list):
        for item in document:
            yield from key_paths(item, f"{path}[]")


def chart_values():
    return key_paths(yaml.safe_load((CHART / "values.yaml").read_text()))


def alerts():
    groups = yaml.safe_load((CHART / "monitoring" / "alerts.yaml").read_text())["groups"]
    return (rule["alert"] for group in groups for rule in group["rules"] if "alert" in rule)


def worker_exports():
    for name in ("engine_adapters.npu_worker.engine", "engine_adapters.npu_worker.kv"):
        module = importlib.import_module(name)
        yield from (f"{name}.{each}" for each in module.__all__ if hasattr(module, each))


def string_literals():
    """For names that only a fault or a setting brings out: error codes, the doctor's causes, environment variables."""
    for package in ("coordinator", "engine_adapters"):
        for file in (ROOT / package).rglob("*.py"):
            nodes = ast.walk(ast.parse(file.read_text()))
            yield from (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))


def admin_api(openapi):
    for path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            route = f"{method.upper()} {path}"
            yield route
            yield from (f"{route} takes {each['name']}" for each in operation.get("parameters", ()))
            yield from (f"{route} answers {status}" for status in operation["responses"])
    for name, schema in openapi["components"]["schemas"].items():
        for field, rule in schema.get("properties", {}).items():
            yield f"{name}.{field}"
            for option in rule.get("anyOf", [rule]):
                yield from (f"{name}.{field} may be {value}" for value in option.get("enum", ()))


def metrics(page):
    for family in text_string_to_metric_families(page):
        if not family.name.endswith("_created"):
            yield f"{family.name} is a {family.type}"
            yield from (f"{family.name} has {label}" for sample in family.samples for label in sample.labels)


def served_routes(url, routes):
    """Those of `routes` that the server has. Its body is not JSON, so no request changes anything."""
    with httpx.Client(
        base_url=url, headers={"content-type": "application/json"}, timeout=60, trust_env=False
    ) as client:

        def answer(method, path):
            reply = client.request(method, path, content=b"{" if method == "POST" else None)
            with contextlib.suppress(ValueError):
                return reply.status_code, json.dumps(reply.json()).replace(path, "")
            return reply.status_code, ""

        for route in routes:
            method, path = route.split()
            if (found := answer(method, path))[0] != 405 and found != answer(method, "/no-such-route"):
                yield route
