"""Jinja as it suits a table's cells: a null is empty text, and nothing is made up for a bad one."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jinja2
from jinja2 import filters, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from splitbatch._tables.input.columns import loose

_NOT_GIVEN: Any = object()


class CellEnvironment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=jinja2.StrictUndefined, finalize=as_value)
        # Jinja's own escapes HTML and sorts keys.
        self.filters["tojson"] = partial(json.dumps, ensure_ascii=False, default=str)
        self.filters["join"] = _join
        self.filters["int"] = partial(_number, filters.do_int)
        self.filters["float"] = partial(_number, filters.do_float)

    def tree(self, source: str) -> nodes.Template:
        tree = self.parse(source)
        _KeysFirst().visit(tree).set_environment(self)
        return tree

    def getitem(self, cell: Any, key: Any) -> Any:
        """A null within a cell is empty text, as a null cell is, and so is any key of that."""
        if isinstance(key, str) and cell == "":
            return ""
        value = super().getitem(cell, key)
        if callable(value) and not isinstance(value, jinja2.Undefined):  # as in `text.title`
            return self.undefined(obj=cell, name=key)
        return as_value(value)

    def getattr(self, cell: Any, name: str) -> Any:
        return super().getattr({} if name == "get" and cell == "" else cell, name)


class Record(dict[str, Any]):
    """A template's `row`, which finds a column as loosely as a variable does."""

    def __missing__(self, key: Any) -> Any:
        for name, cell in self.items():
            if isinstance(key, str) and loose(name) == loose(key):
                return cell
        raise KeyError(key)

    def get(self, key: Any, default: Any = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


class _KeysFirst(NodeTransformer):
    """Makes `row.items` the cell of that name, while `row.items()` stays the method."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        self.generic_visit(node)
        return nodes.Getitem(node.node, nodes.Const(node.attr), node.ctx, lineno=node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        method = node.node
        self.generic_visit(node)
        if isinstance(method, nodes.Getattr):
            node.node = method
        return node


class _Binary(bytes):
    """A template may test or measure these, but not show them."""

    def __repr__(self) -> str:
        raise ValueError("it shows bytes that are not UTF-8 text")

    __str__ = __repr__


def as_value(cell: Any) -> Any:
    """An empty cell is empty text, and never the word None. Some programs store text as bytes."""
    if type(cell) is not bytes:
        return "" if cell is None else cell
    try:
        return cell.decode()
    except UnicodeDecodeError:
        return _Binary(cell)


@jinja2.pass_eval_context
def _join(context: nodes.EvalContext, items: Iterable[Any], *rest: Any, **named: Any) -> str:
    return filters.sync_do_join(context, map(as_value, items), *rest, **named)


def _number(
    parse: Callable[..., Any], cell: Any, default: Any = _NOT_GIVEN, *rest: Any, **named: Any
) -> Any:
    """Jinja's own filters give 0 for `1,200` or `N/A`."""
    number = parse(cell or 0 if default is _NOT_GIVEN else cell, default, *rest, **named)
    if number is _NOT_GIVEN:
        raise ValueError(f"{cell!r} is not a number")
    return number
