"""Turns a tree of text into the schema's types, collecting every fault with its place."""

import math
import re
from pathlib import Path
from typing import Any

from msgspec import inspect

from coordinator.config.document import Node
from coordinator.config.errors import KeyPath, Problem, quoted, suggestion
from coordinator.config.schema import Config
from coordinator.config.units import Units, units_of

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_SYNONYMS = {"warn": "warning"}
_INTEGER = re.compile(r"[+-]?\d{1,18}(_\d{1,6}){0,6}", re.ASCII)
_NUMBER = re.compile(r"[+-]?(\d[\d_]*\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_FILE_KEYS = {"cert_file", "key_file", "ca_file", "snapshot_file", "trace_file", "chat_template", "kubeconfig"}


class _Mismatch(Exception):
    pass


class Binder:
    """Converts a parsed file into a Config, and remembers the line or flag that gave each value."""

    def __init__(self, folder: Path) -> None:
        """Relative paths in the file start from `folder`; those in flags, from the working directory."""
        self._folder = folder
        self._places: dict[KeyPath, str] = {}
        self.faults: list[str] = []

    def bind(self, root: Node) -> Config | None:
        config: Config | None = self._value(root, inspect.type_info(Config), ())
        return None if self.faults else config

    def where(self, path: KeyPath) -> str:
        """The place of the value, or of the nearest section around it that was written down."""
        while path not in self._places:
            path = path[:-1]
        return self._places[path]

    def _value(self, node: Node, kind: inspect.Type, path: KeyPath) -> Any:
        self._places[path] = node.where
        if isinstance(kind, inspect.UnionType):
            kind = next(option for option in kind.types if not isinstance(option, inspect.NoneType))
        try:
            if isinstance(kind, inspect.StructType):
                return self._section(node, kind, path)
            if isinstance(kind, inspect.VarTupleType):
                if not isinstance(node.value, list):
                    raise _Mismatch('expected a list; start each item with "- "')
                return tuple(self._value(item, kind.item_type, (*path, i)) for i, item in enumerate(node.value))
            if isinstance(kind, inspect.DictType):
                if not isinstance(node.value, dict):
                    raise _Mismatch('expected "key: value" pairs')
                if isinstance(kind.value_type, inspect.StrType):
                    return {key: _scalar(child, kind.value_type, None) for key, child in node.value.items()}
                return _untyped(node)
            value = _scalar(node, kind, units_of(path[-1]))
            return self._located(value, path[-1], node) if isinstance(value, str) else value
        except _Mismatch as mismatch:
            self.faults.append(Problem(path, str(mismatch)).describe(node.where))
            return None

    def _section(self, node: Node, kind: inspect.StructType, path: KeyPath) -> Any:
        fields = {field.name: field for field in kind.fields}
        if not isinstance(node.value, dict):
            examples = [name for name, field in fields.items() if field.required] or list(fields)[:3]
            raise _Mismatch(f'expected "key: value" pairs, with keys such as {", ".join(examples)}')
        earlier_faults = len(self.faults)
        values = {}
        misspelt = False
        for key, child in node.value.items():
            if key not in fields:
                # YAML reads `{api_key:secret}` as one key.
                name, colon, _ = key.partition(":")
                advice = "put a space after the colon" if colon else suggestion(key, fields)
                self.faults.append(Problem(path, f"unknown key {quoted(name + colon)}; {advice}").describe(child.where))
                misspelt = True
            elif child.value is not None:
                values[key] = self._value(child, fields[key].type, (*path, key))
        missing = [quoted(name) for name, field in fields.items() if field.required and name not in values]
        if missing and not misspelt:
            raise _Mismatch(f"missing key {' and '.join(missing)}")
        return kind.cls(**values) if len(self.faults) == earlier_faults else None

    def _located(self, text: str, key: str | int, node: Node) -> str:
        if key not in _FILE_KEYS and key != "tokenizer":
            return text
        folder = Path.cwd() if node.where.startswith("--") else self._folder
        try:
            path = folder / Path(text).expanduser()
            is_hub_name = key == "tokenizer" and not text.startswith((".", "~", "/")) and not path.exists()
        except (OSError, RuntimeError):
            raise _Mismatch(f"{quoted(node.written or text)} is not a usable path") from None
        return text if is_hub_name else str(path)


def _scalar(node: Node, kind: inspect.Type, units: Units | None) -> Any:
    if not isinstance(node.value, str):
        raise _Mismatch("expected a single value")
    if node.has_foreign_reference:
        # The value is not shown, since it may be a secret after all.
        raise _Mismatch(
            "this looks like a variable, but only ${NAME} and ${NAME:-default} are replaced; write it that way, "
            "or, if you mean this very text, put it in an environment variable"
        )
    text = node.value.strip()
    shown = quoted(node.written or text)
    if isinstance(kind, inspect.BoolType):
        truth = (_BOOLEANS | {"1": True, "0": False}).get(text.lower())
        if truth is None:
            raise _Mismatch(f"expected true or false, not {shown}")
        return truth
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        return _number(text, kind, shown, units)
    if isinstance(kind, inspect.LiteralType):
        choice = text.lower().replace("-", "_")
        choice = _SYNONYMS.get(choice, choice)
        if choice not in kind.values:
            raise _Mismatch(f"unknown value {shown}; {suggestion(text, map(str, kind.values))}")
        return choice
    if isinstance(kind, inspect.StrType) and kind.min_length and not text:
        raise _Mismatch("must not be empty")
    if text.startswith(("“", "‘", "„")):
        raise _Mismatch('the value is in typographic quotes; use plain ones (")')
    if not text.isprintable():
        raise _Mismatch("the value holds a line break or an invisible character")
    return text


def _number(text: str, kind: inspect.IntType | inspect.FloatType, shown: str, units: Units | None) -> float:
    value = _parse_number(text)
    if value is None and units is not None and (value := units.parse(text)) is None:
        number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
        raise _Mismatch(f"expected {number}, or one with a unit such as {units.example}, not {shown}")
    if isinstance(kind, inspect.IntType):
        if value is None or value != int(value) or abs(value) >= 1 << 63:
            raise _Mismatch(f"expected a whole number, not {shown}")
        value = int(value)
    elif value is None:
        raise _Mismatch(f"expected a number with no unit, not {shown}")
    else:
        value = float(value)
    if kind.ge is not None and value < kind.ge:
        raise _Mismatch(f"must be at least {kind.ge}, not {shown}")
    if kind.gt is not None and value <= kind.gt:
        raise _Mismatch(f"must be more than {kind.gt}, not {shown}")
    if kind.le is not None and value > kind.le:
        raise _Mismatch(f"must be at most {kind.le}, not {shown}")
    return value


def _parse_number(text: str) -> float | None:
    if not _NUMBER.fullmatch(text) or not math.isfinite(value := float(text.replace("_", ""))):
        return None
    return int(text) if _INTEGER.fullmatch(text) and abs(value) < 1 << 63 else value


def _untyped(node: Node) -> Any:
    """A value that the schema leaves open gets the type that it looks like."""
    if isinstance(node.value, dict):
        return {key: _untyped(child) for key, child in node.value.items()}
    if isinstance(node.value, list):
        return [_untyped(item) for item in node.value]
    if node.value is None or node.is_quoted:
        return node.value
    number = _parse_number(node.value)
    return _BOOLEANS.get(node.value.lower(), node.value) if number is None else number
