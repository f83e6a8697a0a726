"""The user's Jinja templates, and the columns that they name."""

import logging
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat
from typing import Any

import jinja2
from jinja2 import meta, nodes

from protocol.errors import Failure, UsageError
from splitbatch._tables.input.columns import find_columns
from splitbatch._tables.input.jinja import CellEnvironment, Record
from splitbatch._tables.suffixes import distinct

log = logging.getLogger(__name__)

_MAX_CAUSE = 300
_RESERVED = {"self", "true", "True", "false", "False", "none", "None"}
_PRINTED = re.compile(r"\{\{-?([^{}|]*?)-?(?:\||\}\})")  # up to any filter


class Template:
    """Cells are only ever the values of variables, so none is read as a template."""

    def __init__(self, option: str, source: str, columns: Sequence[str]) -> None:
        """Raises UsageError unless it compiles and names only these columns."""
        self._option = option
        _refuse_bare_names(option, source, columns)
        environment = CellEnvironment()
        # Set aside, or a column named `range` would not count as a variable.
        functions, environment.globals = environment.globals, {}
        try:
            tree = environment.tree(source)
            variables = meta.find_undeclared_variables(tree)
            # Compiling changes a tree, so it gets its own.
            self._template = environment.from_string(environment.tree(source))
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(
                f"{option} is not valid Jinja, on line {error.lineno}: {error.message} "
                "(a column whose name is not one word is written {{ row['first name'] }})"
            ) from None
        called = {c.node.name for c in tree.find_all(nodes.Call) if type(c.node) is nodes.Name}
        self._functions = {name: functions[name] for name in variables & called & functions.keys()}
        variables -= self._functions.keys()
        keys = []
        if "row" in variables:
            keys = [key for key in map(_row_key, tree.find_all(nodes.Getitem)) if key is not None]
        # A column named `row` is a variable like any other, until a key is looked up in it.
        is_whole_row = "row" in variables and (keys or "row" not in columns)
        names = sorted(variables - {"row"} if is_whole_row else variables)
        found = find_columns(option, names + keys, columns)
        self._variables = {name: found[name] for name in names}
        self._keys = self._row = {key: found[key] for key in keys}
        if is_whole_row and len(keys) < sum(n.name == "row" for n in tree.find_all(nodes.Name)):
            self._row = {name: index for index, name in enumerate(distinct(columns))}
            if columns and not columns[-1]:  # and the template names none that could be missing
                log.warning("a column has no name; --skip-rows skips a title above the header")
        self.columns = {*self._variables.values(), *self._row.values()}
        self._pieces = self._plain_pieces(tree)

    def render(
        self, cells: dict[int, list[Any]], rows: int
    ) -> tuple[list[str], dict[int, Failure]]:
        """A text for each of a batch's records, and the failures of those that have none.

        `cells` has a list for each of `self.columns`.
        """
        if self._pieces is not None:
            parts = (
                repeat(p, rows) if isinstance(p, str) else map(str, cells[p]) for p in self._pieces
            )
            with suppress(ValueError):  # of bytes that are no text; Jinja then finds their rows
                return list(map("".join, zip(*parts, strict=True))), {}
        texts, failures = [""] * rows, {}
        for row in range(rows):
            variables = {name: cells[index][row] for name, index in self._variables.items()}
            variables.update(self._functions)
            if self._row:
                variables["row"] = Record({name: cells[at][row] for name, at in self._row.items()})
            try:
                # `render` would spend as long again on copying the variables.
                context = self._template.new_context(variables, shared=True)
                text = "".join(self._template.root_render_func(context))
                text.encode()  # half of a surrogate pair fails here, and so only this row
                texts[row] = text
            except Exception as error:  # a template is a program, and can raise anything
                cause = str(error)[:_MAX_CAUSE].encode(errors="replace").decode()
                failures[row] = Failure("template_error", f"{self._option} failed: {cause}")
        return texts, failures

    def _plain_pieces(self, tree: nodes.Template) -> list[str | int] | None:
        """Its texts and columns, if it has nothing else. Joining them is far faster than Jinja."""
        if not all(isinstance(part, nodes.Output) for part in tree.body):
            return None
        pieces: list[str | int] = []
        for node in (node for part in tree.body for node in part.iter_child_nodes()):
            if isinstance(node, nodes.TemplateData):
                pieces.append(node.data)
            elif isinstance(node, nodes.Name) and node.name in self._variables:
                pieces.append(self._variables[node.name])
            elif (key := _row_key(node)) is not None:
                pieces.append(self._keys[key])
            else:
                return None
        return pieces or [""]


def variable(column: str) -> str:
    """How a template names the column."""
    return "{{ " + (column if _is_variable(column) else f'row["{column}"]') + " }}"


def _is_variable(name: str) -> bool:
    return name.isidentifier() and name not in _RESERVED


def _refuse_bare_names(option: str, source: str, columns: Sequence[str]) -> None:
    """Jinja would take `{{ 2023 }}`, `{{ "text" }}` or `{{ answer.title }}` for something else."""
    for printed in map(str.strip, _PRINTED.findall(source)):
        name = printed.strip("'\"")
        if name and name in columns and not _is_variable(printed):
            raise UsageError(f"in {option}, write the column {name!r} as {variable(name)}")


def _row_key(node: nodes.Node) -> str | None:
    """The name in `row['name']`."""
    match node:
        case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(key))):
            return key
    return None
