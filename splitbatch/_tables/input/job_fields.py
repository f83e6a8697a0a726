"""Job-wide request fields: `--set`, `--schema` and `--choices`, and `--system` for batch rows."""

import json

import msgspec

from jobs.input.reader import RawRow
from jobs.validation import constraints, dialects, pooled
from jobs.validation.fields import ChatBody, CompletionBody, Json
from jobs.validation.responses import request as responses
from jobs.validation.rows import RowParser
from model_specs.spec import ModelSpec
from protocol.errors import RowError, UsageError
from protocol.requests import task_error
from splitbatch._tables.options import JobOptions

# A row that gives one field of a group has given them all.
_GROUPS = constraints.FIELDS, frozenset({"max_tokens", "max_completion_tokens"})
_THINKING = ("enable_thinking", "reasoning_effort")
_A_CHAT: Json = {"messages": [{"role": "user", "content": "Hi"}]}
_A_PROMPT: Json = {"prompt": "Hi"}
_AN_INPUT: Json = {"url": pooled.EMBEDDINGS, "input": "Hi"}
_A_PAIR: Json = {"query": "Hi", "documents": ["Hi"]}
_POOLED_ONLY = {name for kind in pooled.BODIES.values() for name in kind.__struct_fields__}
_POOLED_ONLY -= {*ChatBody.__struct_fields__, *CompletionBody.__struct_fields__}


def job_fields(options: JobOptions) -> Json:
    """Under OpenAI's names. Raises UsageError for fields that would fail every row."""
    fields = dict(options.fields)
    if own := fields.keys() & {"custom_id", "body", "prompt", "input"}:
        raise UsageError(f"{min(own)} cannot be set for a whole job: each row has its own")
    if fields.keys() & {"system", "system_prompt"}:
        raise UsageError("a job's system message is set with --system")
    if options.embed:
        if options.system or options.schema is not None or options.choices is not None:
            raise UsageError("--embed takes no --system, --schema or --choices")
        if (
            pooled.route({"url": fields.setdefault("url", pooled.EMBEDDINGS)}, {})
            != pooled.EMBEDDINGS
        ):
            raise UsageError("--embed sets the url, so --set cannot")
    elif pooled.route(fields, {}):
        raise UsageError("a table is embedded with --embed; scores need batch rows or LLM.score")
    given = {"json": options.schema, "choice": options.choices}
    if wanted := {kind: value for kind, value in given.items() if value is not None}:
        if len(wanted) > 1 or not constraints.FIELDS.isdisjoint(fields):
            raise UsageError("a job takes one constraint: --schema, --choices or one in --set")
        fields["structured_outputs"] = wanted
    try:
        fields = msgspec.json.decode(msgspec.json.encode(fields))  # tuples become lists
    except (TypeError, ValueError) as error:
        raise UsageError(f"the job's fields are not JSON: {error}") from None
    _check(fields, options.template is not None)
    translated = dialects.translate(_A_CHAT | fields)
    if "messages" not in fields:
        del translated["messages"]
    return translated


def check_task(options: JobOptions, model: ModelSpec) -> None:
    """Refuses the options if they give every row a task that the model cannot do."""
    task = "embed" if options.embed else "generate"
    if (options.embed or options.template is not None) and task not in model.tasks:
        raise UsageError(str(task_error(task, model.tasks)))


def is_chat(fields: Json) -> bool:
    """Whether a template's text is a message, and not a prompt."""
    return "chat" in str(fields.get("url", "chat")) or responses.is_response(fields, {})


def messages_field(fields: Json) -> str:
    return "input" if responses.is_response(fields, {}) else "messages"


def _check(fields: Json, for_table: bool) -> None:
    """Among batch rows, either route may take them."""
    prompts = [_A_CHAT, _A_PROMPT] if is_chat(fields) else [_A_PROMPT]
    if messages_field(fields) == "input":
        fields = _A_CHAT | fields
        prompts = [{"input": fields.pop("messages")}]
    if pooled.route(fields, {}):
        prompts = [{"input": "Hi"}]
    elif not for_table and any(name in _POOLED_ONLY for name in fields):
        is_for_vectors = fields.keys() <= set(pooled.EmbeddingBody.__struct_fields__)
        prompts = [_AN_INPUT if is_for_vectors else _A_PAIR]
    parser = RowParser("", 0, 0)
    rows = [parser.parse(1, RawRow(1, p | fields)) for p in prompts[: 1 if for_table else 2]]
    if parser.unknown_fields:
        raise UsageError(f"no such request field: {', '.join(sorted(parser.unknown_fields))}")
    payload = next((row.payload for row in rows if row.payload), None)
    if payload is None:
        assert rows[0].failure
        raise UsageError(f"the job's fields would fail every row: {rows[0].failure.message}")
    constraint = payload.requests[0].sampling.constraint
    if constraint and constraint.kind == "json_schema":
        from tokenization.limits import Budget  # most jobs can start without these
        from tokenization.schemas.rewrite import rewrite

        try:
            rewrite(json.loads(constraint.source), Budget(constraint.source))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"the schema cannot be enforced: {error}") from None


def with_defaults(row: Json, defaults: Json, system: str | None) -> Json:
    """A batch row with the fields that it lacks. A broken one is left for validation to name."""
    bare = row.get("body") is None
    body = row if bare else row["body"]
    if not isinstance(body, dict):
        return row
    if "url" in defaults:  # from --embed
        row = row | {"url": row.get("url") or defaults["url"]}
        body = row if bare else body
    try:
        if responses.is_response(row, body):
            row = row | {"url": responses.URL}  # what showed it to be one may be renamed here
            body = dialects.translate_settings(row if bare else body)
            given = responses.given_fields(body)
        else:
            body = dialects.translate(body)
            given = set(body)
    except RowError:
        return row
    given = given.union(*(group for group in _GROUPS if not group.isdisjoint(given)))
    if "reasoning_effort" in given and (of_job := defaults.get("chat_template_kwargs")):
        # The template's variables would win over the row's effort.
        others = {name: value for name, value in of_job.items() if name not in _THINKING}
        defaults = defaults | {"chat_template_kwargs": others}
    variables = [each.get("chat_template_kwargs") for each in (defaults, body)]
    body |= {name: value for name, value in defaults.items() if name not in given}
    match variables:
        case [dict(of_job), dict(of_row)]:
            body["chat_template_kwargs"] = of_job | of_row
    match body:
        case {"messages": [{"role": "system" | "developer"}, *_]}:
            pass
        case _ if system and "system" not in given:
            body["system"] = system
    return body if bare else row | {"body": body}
