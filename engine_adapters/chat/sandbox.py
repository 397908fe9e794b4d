"""The Jinja sandbox that transformers gives chat templates, built without importing transformers."""

import json
from collections.abc import Callable
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro, Undefined
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS_ATTRIBUTES: dict[type, frozenset[str]] = {
    LoopContext: frozenset({"first", "last", "index", "index0", "length"}),
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset({"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "rsplit", "replace", "lower"}),
}
_PLAIN_TYPES = frozenset({bool, int, str, list, dict, type(None)})
_MARKUP_FILTERS = frozenset({"safe", "e", "escape", "forceescape", "urlize", "xmlattr"})
_usual_json = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training, and prints it unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Compiler(CodeGenerator):
    """Reads a key that a variable's dict has in the template's own code, without a call to the sandbox."""

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:
        self._with_shortcut(node, None if node.attr in _DICT_ATTRIBUTES else node.attr, frame, super().visit_Getattr)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:
        key = node.arg.value if isinstance(node.arg, nodes.Const) else None
        self._with_shortcut(node, key, frame, super().visit_Getitem)

    def _with_shortcut(
        self, node: nodes.Getattr | nodes.Getitem, key: object, frame: Frame, as_usual: Callable[[Any, Frame], None]
    ) -> None:
        if type(key) is not str or not isinstance(node.node, nodes.Name):
            return as_usual(node, frame)
        variable = frame.symbols.ref(node.node.name)
        self.write(f"({variable}[{key!r}] if type({variable}) is dict and {key!r} in {variable} else ")
        as_usual(node, frame)
        return self.write(")")


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, quicker on the commonest look-ups. `bench.tokenizer --stock-sandbox` shows by how much."""

    code_generator_class = _Compiler

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        # `message.role` is most of what templates do, and Jinja gets there by way of an exception.
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else Undefined(None, obj, attribute)
        if attribute in _HARMLESS_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and attribute[:1] != "_" and type(value := getattr(obj, attribute, ...)) in _PLAIN_TYPES:
            return value
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Jinja searches each function for marks that neither a macro nor a method of a string or dict can have."""
        if type(function) is Macro:
            args = (context.eval_ctx, *args)
        elif type(function) is not BuiltinMethodType or type(function.__self__) not in (str, dict):
            return super().call(context, function, *args, **kwargs)
        kwargs.pop("_loop_vars", None)
        kwargs.pop("_block_vars", None)
        return function(*args, **kwargs)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        # Jinja comes to the same verdict on these types after a dozen isinstance checks.
        if type(obj) in (LoopContext, _Namespace, str):
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _public(name: object) -> None:
    if str(name).startswith("_"):
        raise SecurityError("a namespace cannot hold a name that starts with an underscore")


class _Namespace(Namespace):
    """Jinja looks up methods such as `__html__` on instances, so a template may not plant them."""

    def __setitem__(self, name: str, value: Any) -> None:
        _public(name)
        super().__setitem__(name, value)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    values = dict(*args, **kwargs)
    for name in values:
        _public(name)
    return _Namespace(values)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: int | None = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    if not (ensure_ascii or sort_keys) and indent is None and separators is None:
        return _usual_json(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def print_sums_in_parts(tree: nodes.Template) -> None:
    """Turns `{{ "a" + b + c }}` into `{{ "" + "a" }}{{ "" + b }}{{ "" + c }}`, which copies no message's text.

    What is not a string fails as before. Markup would escape its neighbours, so a template that can make any is spared.
    The turn of `bench.overhead` shows the gain, which is in cache misses and so hides in a tight loop.
    """
    if tree.find(nodes.EvalContextModifier) or any(map(_may_make_markup, tree.find_all(nodes.Filter))):
        return
    for output in list(tree.find_all(nodes.Output)):
        output.nodes = [part for printed in output.nodes for part in _in_parts(printed)]


def _may_make_markup(used: nodes.Filter) -> bool:
    named = used.args[0] if used.name == "map" and used.args else nodes.Const(used.name)
    return not isinstance(named, nodes.Const) or named.value in _MARKUP_FILTERS


def _in_parts(printed: nodes.Expr) -> list[nodes.Expr]:
    terms = [printed]
    while isinstance(first := terms[0], nodes.Add):
        terms[:1] = first.left, first.right
    if len(terms) == 1 or not any(isinstance(term, nodes.Const) and isinstance(term.value, str) for term in terms[:2]):
        return [printed]
    return [nodes.Add(nodes.Const(""), term).set_lineno(printed.lineno) for term in terms]  # type: ignore[misc]


def template_sandbox() -> ImmutableSandboxedEnvironment:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, "jinja2.ext.loopcontrols"])
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(
        namespace=_namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda pattern: datetime.now().strftime(pattern),
    )
    return sandbox
