"""A column for each top-level property of a job's JSON schema."""

from collections.abc import Mapping
from typing import Any

import msgspec
import pyarrow as pa

from splitbatch._tables.cells import arrow_cells

_MAX_DEPTH = 8  # a schema may refer to itself
_SCALARS = {
    "string": pa.string(),
    "integer": pa.int64(),
    "number": pa.float64(),
    "boolean": pa.bool_(),
}
_TYPING = frozenset({"type", "const", "enum", "$ref", "allOf", "anyOf", "oneOf"})
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def property_types(schema: Mapping[str, Any]) -> dict[str, pa.DataType]:
    """Scalars and lists of them get their own type, and anything else is JSON."""
    root = schema if "properties" in schema else schema.get("schema", schema)  # OpenAI's wrapper
    found: dict[str, list[Any]] = {}
    for part in _parts(root, root):
        if isinstance(properties := part.get("properties"), dict):
            for name, value in properties.items():
                found.setdefault(name, []).extend(_parts(value, root))
    return {name: _type(parts, root) for name, parts in found.items()}


def _parts(schema: Any, root: Any, depth: int = 0) -> list[dict[str, Any]]:
    """The schema, and all that it refers to or combines."""
    if not isinstance(schema, dict) or depth > _MAX_DEPTH:
        return []
    others = [_target(schema["$ref"], root)] if "$ref" in schema else []
    for keyword in ("allOf", "anyOf", "oneOf"):
        others += schema[keyword] if isinstance(schema.get(keyword), list) else []
    return [schema, *(part for other in others for part in _parts(other, root, depth + 1))]


def _target(reference: Any, root: Any) -> Any:
    for step in str(reference).split("/")[1:]:
        root = root.get(step) if isinstance(root, dict) else None
    return root


def _type(parts: list[dict[str, Any]], root: Any, nested: bool = False) -> pa.DataType:
    names: set[str] = set()
    for part in parts:
        declared = part.get("type", [])
        names.update(map(str, declared if isinstance(declared, list) else [declared]))
        values = [part["const"]] if "const" in part else part.get("enum")
        if isinstance(values, list):
            names.update(_JSON_TYPES.get(type(value), "object") for value in values)
        if _has_open_branch(part) or "prefixItems" in part or isinstance(part.get("items"), list):
            return pa.json_()
    names -= {"null", "integer"} if "number" in names else {"null"}
    if names == {"array"} and not nested:
        items = [item for part in parts for item in _parts(part.get("items"), root)]
        if (item := _type(items, root, nested=True)) != pa.json_():
            return pa.list_(item)
    return _SCALARS.get(names.pop(), pa.json_()) if len(names) == 1 else pa.json_()


def _has_open_branch(schema: dict[str, Any]) -> bool:
    """Whether a union, which has no type itself, has a branch that gives none either."""
    unions = (schema.get(keyword) for keyword in ("anyOf", "oneOf"))
    branches = (branch for union in unions if isinstance(union, list) for branch in union)
    return "type" not in schema and any(
        not isinstance(branch, dict) or _TYPING.isdisjoint(branch) for branch in branches
    )


def parse_answer(text: str | None) -> dict[str, Any]:
    """Empty for an answer that was cut off, or is no object."""
    try:
        value = msgspec.json.decode(text or "")
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def property_cells(values: list[Any], kind: pa.DataType) -> pa.Array:
    """A value that the type cannot hold is null here, and stands only in `answer`."""
    try:
        if kind == pa.float64():  # Arrow refuses an integer that it would round
            values = [float(value) if type(value) is int else value for value in values]
        return arrow_cells(values, kind)
    except (pa.ArrowException, OverflowError):
        if len(values) == 1:
            return pa.nulls(1, kind)
        return pa.concat_arrays([property_cells([value], kind) for value in values])
