"""The options of `run`, `submit` and `check` that say how the input becomes requests."""

import csv
import functools
import inspect
import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.structs import replace

from protocol.errors import UsageError
from splitbatch._cli.options import Command
from splitbatch._cli.terminal import say
from splitbatch._tables.options import JobOptions, Layout


def _text(metavar: str, about: str) -> Any:
    return typer.Option(metavar=metavar, help=about)


def _job_options(
    template: Annotated[
        str | None,
        _text("TEXT|@FILE", "The message for each row of a table, in Jinja: 'Review: {{ text }}'."),
    ] = None,
    system: Annotated[str | None, _text("TEXT|@FILE", "The system message, in Jinja too.")] = None,
    choices: Annotated[str | None, _text("A,B,C|@FILE", "Every answer is one of these.")] = None,
    schema: Annotated[str | None, _text("FILE", "Every answer fits this JSON schema.")] = None,
    embed: Annotated[
        bool, typer.Option("--embed", help="Embed each row's text instead of answering it.")
    ] = False,
    fields: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="FIELD=VALUE", help="A request field for every row that lacks it."
        ),
    ] = None,
    id_column: Annotated[str | None, _text("NAME", "The column that holds the custom_id.")] = None,
    image_columns: Annotated[
        list[str] | None,
        typer.Option(
            "--image-column", metavar="NAME", help="A column of images that go with the message."
        ),
    ] = None,
    delimiter: Annotated[str | None, _text("CHARACTER", "A CSV file's, such as ';'.")] = None,
    encoding: Annotated[str | None, _text("NAME", "A CSV file's, if it is not UTF-8.")] = None,
    literal_quotes: Annotated[
        bool, typer.Option("--literal-quotes", help="Quotes in a CSV file are ordinary characters.")
    ] = False,
    skip_rows: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Rows above a table's header.")
    ] = None,
    sheet: Annotated[
        str | None, _text("NAME", "The sheet of a workbook, if not the first.")
    ] = None,
) -> JobOptions:
    options = JobOptions(
        template=_text_or_file("--template", template),
        system=_text_or_file("--system", system),
        schema=None if schema is None else _schema(schema),
        choices=None if choices is None else _choices(choices),
        embed=embed,
        fields=dict(map(_field, fields or [])),
        id_column=id_column,
        image_columns=tuple(image_columns or ()),
        layout=Layout(
            delimiter=None if delimiter is None else _delimiter(delimiter),
            encoding=encoding,
            literal_quotes=literal_quotes,
            skip_rows=skip_rows or 0,
            sheet=sheet,
        ),
    )
    try:
        msgspec.json.encode(options)
    except UnicodeEncodeError:
        raise UsageError("an option holds bytes that are not text in this locale") from None
    named = [x[1:] for x in (template, system, choices) if x and x.startswith("@")]
    if schema and not _is_inline(schema):
        named.append(schema.removeprefix("@"))
    return replace(options, files=tuple(map(os.path.expanduser, named)))


def bundle(argument: str, make: Callable[..., object]) -> Callable[[Command], Command]:
    """Gives a command this argument, and as flags the parameters of the function that makes it."""
    flags = inspect.signature(make).parameters

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(**arguments: Any) -> None:
            made = make(**{name: arguments.pop(name) for name in flags})
            command(**arguments, **{argument: made})

        own = [p for p in inspect.signature(command).parameters.values() if p.name != argument]
        vars(wrapper)["__signature__"] = inspect.Signature([*own, *flags.values()])
        return wrapper

    return decorate


with_job_options = bundle("options", _job_options)


def _text_or_file(option: str, value: str | None) -> str | None:
    if value and value.startswith("@"):
        return _read(value[1:])
    if value and "." in value and os.path.isfile(value):
        raise UsageError(f"{option} takes text; to read the file, write {option} @{value}")
    return value


def _read(name: str) -> str:
    try:
        return Path(name).expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"cannot read {name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"cannot read {name}: it is not UTF-8") from error


def _json(text: str, what: str, **hooks: Any) -> Any:
    try:
        return json.loads(text, **hooks)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{what} is not valid JSON: {error}") from None


def _is_inline(schema: str) -> bool:
    return schema.lstrip().startswith("{")


def _schema(value: str) -> dict[str, Any]:
    text = value if _is_inline(value) else _read(value.removeprefix("@"))
    if not isinstance(schema := _json(text, "--schema"), dict):
        raise UsageError("--schema must hold a JSON object")
    return schema


def _choices(value: str) -> list[str]:
    """A file has a JSON list, or a choice on each line."""
    text = (_text_or_file("--choices", value) or "").strip()
    if re.fullmatch(r'\[\s*".*|\[[^\]]*\]', text, re.DOTALL):  # but not `[yes],[no]`
        choices = _json(text, "--choices", parse_int=str, parse_float=str)
        return [json.dumps(each) if isinstance(each, bool) else each for each in choices]
    lines = text.splitlines()
    if not value.startswith("@"):
        lines = [cell for row in csv.reader(lines, skipinitialspace=True) for cell in row]
    choices = [choice.strip() for choice in lines if choice.strip()]
    if len(choices) == 1:
        between = "a file has one on each line" if value.startswith("@") else "commas part them"
        say(f"warning: every answer will be {choices[0][:80]!r}, the only choice; {between}")
    return choices


def _field(setting: str) -> tuple[str, Any]:
    name, equals, value = setting.partition("=")
    if not (name and equals):
        raise UsageError(f"--set takes FIELD=VALUE, as in temperature=0, and not {setting!r}")
    try:
        return name.strip(), msgspec.json.decode(value)
    except (ValueError, RecursionError):
        return name.strip(), value


def _delimiter(value: str) -> str:
    value = "\t" if value in ("\\t", "tab") else value
    if len(value) != 1 or value in '"\r\n':
        raise UsageError(f"--delimiter takes one character, or tab, and not {value!r}")
    return value
