"""Turns the fields of the config into options, once for all commands."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from msgspec.inspect import BoolType, DateType, FloatType, IntType, LiteralType, VarTupleType

from protocol.config import Config
from splitbatch._launch.settings import bare_type, flag, load_config
from splitbatch._launch.vllm_names import SYNONYMS

Command = Callable[..., None]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Job = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, or any unique prefix.")]
# Inputs and outputs are text, because a Path would drop a slash from s3://.
ABOUT_INPUT = "A JSONL, CSV, TSV, Parquet or xlsx file; a folder, a glob or a URL; or - for stdin."
ABOUT_OUTPUT = "A .jsonl, .gz, .zst, .parquet, .csv or .xlsx file or URL, or - for stdout."
Input = Annotated[str, typer.Argument(metavar="INPUT", help=ABOUT_INPUT)]
EscapeFormulas = Annotated[
    bool,
    typer.Option(
        "--escape-formulas/--no-escape-formulas",
        show_default=False,
        help="In CSV, put an apostrophe before text that starts like a formula. Default: on.",
    ),
]

_File = Annotated[
    Path | None,
    typer.Option(
        "--config", envvar="SPLITBATCH_CONFIG", metavar="FILE", help="A TOML file of settings."
    ),
]


def configured(*names: str) -> Callable[[Command], Command]:
    """Gives a command its `config` argument, and a flag for each named field (by default, all)."""
    names = names or Config.__struct_fields__

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def wrapper(config_file: Path | None, **arguments: Any) -> None:
            flags = {name: arguments.pop(name) for name in names}
            given = {name: value for name, value in flags.items() if value not in (None, [])}
            command(config=load_config(config_file, os.environ, given), **arguments)

        own = inspect.signature(command).parameters.values()
        parameters = [parameter for parameter in own if parameter.name != "config"]
        parameters.append(_parameter("config_file", _File))
        parameters += [_parameter(name, _option(name)) for name in names]
        # Typer reads a command's options from these two.
        vars(wrapper)["__signature__"] = inspect.Signature(parameters)
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parameter(name: str, annotation: Any) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=None, annotation=annotation)


@functools.cache
def _option(name: str) -> Any:
    about: msgspec.Meta = Config.__annotations__[name].__metadata__[-1]
    default = getattr(Config(), name)
    declaration, metavar = flag(name), "TEXT"
    # Values stay text here, so that flags, variables and the file are all checked in one place.
    value: Any = str | None
    match bare_type(name):
        case BoolType():
            declaration, value = f"{declaration}/--no-{declaration[2:]}", bool | None
            default = "on" if default else None
        case VarTupleType():
            value = list[str] | None
        case LiteralType(values=choices):
            metavar = "|".join(map(str, choices))
        case IntType():
            metavar = "N"
        case DateType():
            metavar = "YYYY-MM-DD"
        case FloatType():
            metavar = "SECONDS"
            default = f"{default:g}"
    note = f" Default: {default}." if default else ""
    declarations = declaration, *SYNONYMS.get(name, ())
    option = typer.Option(*declarations, metavar=metavar, help=f"{about.description}{note}")
    return Annotated[value, option]


client_command = configured("home")


def job_command(command: Command) -> Command:
    """A client's command, which gets a whole id as its `job` even if a prefix was typed."""

    @functools.wraps(command)
    def wrapper(config: Config, job: str | None, **arguments: Any) -> None:
        from splitbatch._cli.job_access import whole_id

        command(config=config, job=job and whole_id(config, job), **arguments)

    return client_command(wrapper)
