"""Reads YAML into a tree that remembers its lines. Scalars stay text until the schema says what they are."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass

import yaml

from coordinator.config.errors import ConfigError, quoted

MAX_VALUES = 500_000
"""Aliases can make a small file expand without end."""

_REFERENCE = re.compile(r"\$(\$?)\{([A-Za-z_]\w*)(?::-([^}\n]*))?\}", re.ASCII)
_FOREIGN_REFERENCE = re.compile(
    r"""\$\{[^}]*(\}|$)                   # ${env:X}, ${X-y}, ${ X }
    | \$\([A-Za-z_][^)]*\)               # Kubernetes and make
    | \{\{.*\}\}                         # a template that was not filled in
    | ^\$[A-Z_][A-Z0-9_]*$ | ^\$[a-z]+(_[a-z0-9]+)+$ | \$[A-Z]{2,}(_[A-Z0-9]+)+\b
    | ^\$env: | ^%[A-Z_][A-Z0-9_]*%$     # Windows
    | ^os\.environ/                      # LiteLLM
    | ^\$(?i:\w*(key|token|secret|password))$ | -\$[A-Z]{3,}$
    | ^(env|ENV)[:.](//)?[A-Z][A-Z0-9_]*$
    | ^(\#?\{|<|__|@|%\(|\(\()[A-Z][A-Z0-9_]{2,}(\}\#?|>|__|@|\)s|\)\))$   # {X}, <X>, __X__, @X@, %(X)s, ((X))
    | ^<[\w-]*(key|token|secret|nil)[\w-]*>$                           # an example's, or Go's for nothing
    | ^ENC\[ | ^op:// | ^vault:[^\#]*\# | ^ref\+\w+://                  # a secret that was not fetched
    """,
    re.ASCII | re.VERBOSE,
)
"""Other tools' ways to name a variable. It is narrow enough to let through a password that merely holds a `$`."""
_BARE_VARIABLE = re.compile(r"\$([A-Za-z_]\w{2,})", re.ASCII)
_STAND_IN = re.compile("\ue000(\\d+)\ue001")
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass
class Node:
    """One value of the config file, with the place where it was written."""

    value: "str | list[Node] | dict[str, Node] | None"
    where: str
    """`file:line`, or the flag that gave the value."""
    is_quoted: bool = False
    written: str | None = None
    """The text before `${NAME}` was replaced. Messages show this, since the environment holds secrets."""
    has_foreign_reference: bool = False
    """It seems to name a variable in a syntax that we do not replace, such as `$NAME`."""


def decode_text(data: bytes, name: str) -> str:
    encoding = next((codec for mark, codec in _BYTE_ORDER_MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and 0 in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{name}:{line}: this line is not valid UTF-8; save the file as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text).rstrip("\x1a")


def read_document(data: bytes, name: str, environment: Mapping[str, str]) -> Node:
    return _Reader(name, environment).read(decode_text(data, name))


class _Reader:
    def __init__(self, name: str, environment: Mapping[str, str]) -> None:
        self._name = name
        self._environment = environment
        self._references: list[re.Match[str]] = []
        self._values = 0

    def read(self, text: str) -> Node:
        # References are hidden from the parser: their braces would end `{port: ${PORT}}`, and a value from the
        # environment must never be read as YAML. Text pasted from a web page has no-break spaces.
        text = _REFERENCE.sub(self._hide, text)
        text = re.sub(r"(?m)^[ \xa0]+", lambda indent: " " * len(indent[0]), text)
        text = re.sub(r"(?m)[ \t\xa0]+$", "", text)
        text = text.replace(":\xa0", ": ")
        try:
            documents = [self._node(root, root) for root in yaml.compose_all(text, yaml.SafeLoader)]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error, text) from None
        except yaml.reader.ReaderError as error:
            line = text.count("\n", 0, error.position) + 1
            raise ConfigError(
                f"{self._name}:{line}: control characters are not allowed; is this a text file?"
            ) from None
        except RecursionError:
            raise ConfigError(f"{self._name}:1: values are nested too deeply, or an alias contains itself") from None
        documents = [document for document in documents if document.value is not None]
        if not documents:
            raise ConfigError(f"{self._name}:1: the file holds no settings")
        if len(documents) > 1:
            raise ConfigError(f'{documents[1].where}: a second YAML document starts here; remove the "---"')
        return documents[0]

    def _syntax_error(self, error: yaml.MarkedYAMLError, text: str) -> ConfigError:
        mark = error.problem_mark or error.context_mark
        line = mark.line + 1 if mark else 1
        message = f"not valid YAML: {error.problem}"
        if mark and text[mark.index : mark.index + 1] == "\t":
            message = "YAML does not allow a tab here; use spaces"
        elif error.context_mark and error.context_mark.line + 1 != line:
            message += f" ({error.context} that starts on line {error.context_mark.line + 1})"
        return ConfigError(f"{self._name}:{line}: {message}")

    def _hide(self, reference: re.Match[str]) -> str:
        self._references.append(reference)
        return f"\ue000{len(self._references) - 1}\ue001"

    def _as_written(self, text: str) -> str:
        return _STAND_IN.sub(lambda found: self._reference(found)[0], text)

    def _reference(self, stand_in: re.Match[str]) -> re.Match[str]:
        if len(stand_in[1]) > 9 or int(stand_in[1]) >= len(self._references):
            raise ConfigError(f"{self._name}:1: the file holds the private-use character U+E000; remove it")
        return self._references[int(stand_in[1])]

    def _expand(self, stand_in: re.Match[str], where: str) -> str:
        reference = self._reference(stand_in)
        escaped, variable, default = reference.groups()
        if escaped:
            return reference[0][1:]
        value = self._environment.get(variable, "").strip() or default
        if value is None:
            state = "empty" if variable in self._environment else "not set"
            raise ConfigError(
                f"{where}: the environment variable {variable} is {state}; set it, or write ${{{variable}:-default}}"
            )
        return value

    def _node(self, source: yaml.Node, anchor: yaml.Node, key: str = "") -> Node:
        where = f"{self._name}:{anchor.start_mark.line + 1}"
        self._values += 1
        if self._values > MAX_VALUES:
            raise ConfigError(f"{where}: the file expands to more than {MAX_VALUES} values")
        if not source.tag.startswith("tag:yaml.org,2002:") or "python" in source.tag:
            raise ConfigError(f'{where}: YAML tags are not supported; put a value that starts with "!" in quotes')
        if isinstance(source, yaml.SequenceNode):
            return Node([self._node(item, item, key) for item in source.value], where)
        if isinstance(source, yaml.MappingNode):
            return Node(self._entries(source), where)
        assert isinstance(source, yaml.ScalarNode)
        text = _STAND_IN.sub(lambda found: self._expand(found, f"{where}: {key}" if key else where), source.value)
        written = self._as_written(source.value)
        absent = source.tag.endswith(":null") or (written != "" and text == "")
        return Node(None if absent else text, where, source.style is not None, written, self._is_foreign(written))

    def _is_foreign(self, written: str) -> bool:
        literal = _REFERENCE.sub(lambda found: (not found[1] and found[3]) or " ", written.strip())
        names = _BARE_VARIABLE.findall(literal)
        return bool(_FOREIGN_REFERENCE.search(literal)) or any(name in self._environment for name in names)

    def _entries(self, mapping: yaml.MappingNode) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for key, value in mapping.value:
            where = f"{self._name}:{key.start_mark.line + 1}"
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"{where}: a key must be a word; is a template's {{{{...}}}} left unfilled?")
            name = self._as_written(key.value)
            node = self._node(value, key, name)
            if key.tag.endswith(":merge"):
                for base in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(base.value, dict):
                        raise ConfigError(f'{where}: "<<" takes an alias of a section, such as *defaults')
                    merged = base.value | merged
            elif name in own:
                raise ConfigError(f"{where}: duplicate key {quoted(name)}; it is already set at {own[name].where}")
            else:
                own[name] = node
        return merged | own
