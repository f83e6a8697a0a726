"""`--help` in groups, with the everyday options and commands first."""

from collections.abc import Iterable, Sequence
from typing import Any

from typer.core import TyperCommand, TyperGroup

from protocol.config import Config

_EVERYDAY, _TABLES = "Options", "Reading and writing tables"
_FEW = 10  # options, which need no groups
# Each group of settings runs from this field of the config to the next group's.
_FIRST_SETTINGS = {
    "model": "The model",
    "prefill": "Groups and devices",
    "kv_cache_tokens": "Each worker",
    "launcher": "Where the services are",
    "media_root": "Where images may come from",
    "max_job_bytes": "Limits",
}
_OF_TABLES = (
    "id_column",
    "image_columns",
    "delimiter",
    "encoding",
    "literal_quotes",
    "skip_rows",
    "sheet",
    "escape_formulas",
)
# Beside `model`, the settings that each command is mostly given.
_EVERYDAY_SETTINGS = {
    "run": ("tp",),
    "up": ("tp", "host", "port"),
    "doctor": ("tp",),
    "api": ("host", "port", "redis_url"),
    "coordinator": ("redis_url", "coordinator_url"),
    "worker": ("tp", "coordinator_url"),
}
# Any other command is an everyday one.
_COMMANDS = {
    "With a cluster that stays up": ("up", "submit", "cancel", "retry", "workers", "apply"),
    "For long prompts": ("sparse-search",),
    "Single services, for compose and other schedulers": ("api", "coordinator", "worker"),
}

Section = tuple[str, Sequence[tuple[str, str]]]  # a title, and names with their descriptions


class GroupedOptions(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        titles = _titles(ctx.info_name)
        order = ["Arguments", _EVERYDAY, _TABLES, *_FIRST_SETTINGS.values()]
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in order}
        parameters = sorted(self.get_params(ctx), key=lambda each: each.name != "model")
        for parameter in parameters:
            title = titles.get(parameter.name, _EVERYDAY) if len(parameters) > _FEW else _EVERYDAY
            if entry := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else title].append(entry)
        _write(formatter, sections.items())


class GroupedCommands(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        titles = {name: title for title, names in _COMMANDS.items() for name in names}
        sections: dict[str, list[tuple[str, str]]] = {key: [] for key in ["Commands", *_COMMANDS]}
        width = max(map(len, self.commands))
        for name, command in self.commands.items():
            about = command.get_short_help_str(formatter.width)
            sections[titles.get(name, "Commands")].append((name.ljust(width), about))
        _write(formatter, sections.items())


def _titles(command: str) -> dict[str | None, str]:
    """The group of each option that is not an everyday one."""
    titles: dict[str | None, str] = dict.fromkeys(_OF_TABLES, _TABLES)
    title = ""
    for name in Config.__struct_fields__:
        title = _FIRST_SETTINGS.get(name, title)
        if name not in ("model", *_EVERYDAY_SETTINGS.get(command, ())):
            titles[name] = title
    return titles


def _write(formatter: Any, sections: Iterable[Section]) -> None:
    for title, entries in sections:
        if entries:
            with formatter.section(title):
                formatter.write_dl(entries)
