"""Whether an engine hands a template each message's content as a list of parts or as one string."""

from jinja2 import nodes

_MEDIA_WORDS = ("image", "audio", "video", "vision")
_MESSAGE_NAMES = {"message", "msg", "m"}


def loops_over_content(tree: nodes.Template) -> bool:
    """True if the template loops over a message's content, directly or in a macro."""
    loops = list(tree.find_all(nodes.For))
    lists = {"messages"}
    for assignment in tree.find_all(nodes.Assign):
        if isinstance(assignment.target, nodes.Name) and _is_name(assignment.node, lists):
            lists.add(assignment.target.name)
    messages = {
        loop.target.name for loop in loops if isinstance(loop.target, nodes.Name) and _is_name(loop.iter, lists)
    }
    if any(_is_content(loop.iter, messages) for loop in loops):
        return True

    in_macros: set[int] = set()
    for macro in tree.find_all(nodes.Macro):
        parameters = _content_parameters(tree, macro, messages)
        for loop in macro.find_all(nodes.For):
            in_macros.add(id(loop))
            if isinstance(loop.iter, nodes.Name) and loop.iter.name in parameters:
                return True
    outside = [loop.iter for loop in loops if id(loop) not in in_macros]
    return any(isinstance(source, nodes.Name) and source.name == "content" for source in outside)


def mentions_media(source: str, tree: nodes.Template) -> bool:
    """True if the template names a kind of media anywhere, or plainly loops over a message's content."""
    if any(word in source for word in _MEDIA_WORDS):
        return True
    return any(_is_content(loop.iter, _MESSAGE_NAMES) for loop in tree.find_all(nodes.For))


def _content_parameters(tree: nodes.Template, macro: nodes.Macro, messages: set[str]) -> set[str]:
    names: set[str] = set()
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and call.node.name == macro.name:
            passed = [(parameter.name, value) for parameter, value in zip(macro.args, call.args, strict=False)]
            passed += [(keyword.key, keyword.value) for keyword in call.kwargs]
            names.update(name for name, value in passed if _is_content(value, messages))
    return names


def _unwrapped(node: nodes.Node | None) -> nodes.Node | None:
    """Filters, tests and slices leave a list a list of the same things."""
    while isinstance(node, nodes.Filter | nodes.Test) or (
        isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
    ):
        node = node.node
    return node


def _is_name(node: nodes.Node, names: set[str]) -> bool:
    inner = _unwrapped(node)
    return isinstance(inner, nodes.Name) and inner.name in names


def _is_content(node: nodes.Node, messages: set[str]) -> bool:
    match _unwrapped(node):
        case nodes.Getattr(node=nodes.Name(name=name), attr="content"):
            return name in messages
        case nodes.Getitem(node=nodes.Name(name=name), arg=nodes.Const(value="content")):
            return name in messages
    return False
