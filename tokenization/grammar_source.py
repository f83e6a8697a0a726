"""Writes what a request allows as its answer in llguidance's Lark dialect."""

import json
import re
from typing import NamedTuple

from llguidance import regex_to_lark

from protocol.requests import Chat, Constraint, Request
from tokenization.lark import Lark, literal
from tokenization.limits import Budget
from tokenization.replies.base import ReplyFormat
from tokenization.replies.tool_calls import Function, callable_functions, must_call
from tokenization.schemas.rewrite import rewrite

_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}
_JSON_OPENING = re.compile(r'\{|^ *\[|\[\s*\Z|\A\s*"', re.MULTILINE)
_STRING_OR_SPACE = re.compile(r'("(?:[^"\\]|\\.?)*+"?)|\s+')


class GrammarKey(NamedTuple):
    """All of a request that shapes its grammar: an answer to the constraint, or else calls."""

    constraint: Constraint | None
    functions: str | None = None  # JSON: [[name, schema of the parameters], ...]
    parallel: bool = False
    chat: bool = False  # a reply in the model's format, as a completion's text is not

    @property
    def without_calls(self) -> "GrammarKey":
        return GrammarKey(self.constraint, chat=self.chat)

    @property
    def characters(self) -> int:
        return len(self.constraint.source if self.constraint else "") + len(self.functions or "")


def grammar_key(request: Request, shows_tools: bool) -> GrammarKey:
    prompt, constraint = request.prompt, request.sampling.constraint
    forced = must_call(prompt)
    functions = callable_functions(prompt)
    if not isinstance(prompt, Chat):
        return GrammarKey(constraint)
    if not (forced or (functions and shows_tools)):
        return GrammarKey(constraint, chat=True)
    return GrammarKey(
        None if forced else constraint,
        json.dumps([[function["name"], function.get("parameters")] for function in functions]),
        prompt.parallel_tool_calls and prompt.tool_name is None,
        chat=True,
    )


def write_grammar(key: GrammarKey, reply_format: ReplyFormat) -> str:
    """Raises ValueError for a constraint or a tool that cannot be written down."""
    lark, answer, calls = Lark(reply_format.marker_ids), None, None
    if key.constraint is not None:
        answer = _answer_rule(lark, key.constraint)
    if key.functions is not None:
        calls = lark.rule(reply_format.calls_rule(lark, _functions(key.functions), key.parallel))
    reply = reply_format.start_rule(lark, answer, calls) if key.chat else answer
    assert reply is not None
    return lark.source(reply)


def begun_json(text: str) -> str:
    """The JSON that a continued message has begun, after any words or code fence that lead up to
    it. Its white space is put in the form that the grammar allows."""
    opening = _JSON_OPENING.search(text)
    begun = text[opening.start() :].lstrip() if opening else ""
    return _STRING_OR_SPACE.sub(lambda found: found[1] or " ", begun)


def _answer_rule(lark: Lark, constraint: Constraint) -> str:
    budget = Budget(constraint.source)
    if constraint.kind == "regex":
        budget.add_regex(constraint.source)
        # As in JSON Schema's patterns, \d and \w are ASCII.
        return f"/{regex_to_lark(constraint.source, 'dw')}/" if constraint.source else '""'
    value = json.loads(constraint.source)
    if constraint.kind == "json_schema":
        if not (isinstance(value, dict) or value is True):
            raise ValueError("a JSON schema must be an object")
        return lark.json(rewrite({} if value is True else value, budget))
    if not (value and isinstance(value, list) and all(isinstance(item, str) for item in value)):
        raise ValueError("the choices must be a list of one or more strings")
    # As one lexeme, the parser's limits do not bound the number of choices.
    return lark.terminal(" | ".join(map(literal, value)))


def _functions(source: str) -> list[Function]:
    budget, functions = Budget(source), []
    for name, parameters in json.loads(source):
        if not isinstance(parameters, dict | None):
            raise ValueError(f"the parameters of {name} must be a JSON schema object")
        only_object = {"type": "object", "nullable": False}
        schema = rewrite((parameters or _NO_PARAMETERS) | only_object, budget)
        functions.append(Function(name, schema))
    if not functions:
        raise ValueError("`tool_choice` asks for a call of a function that `tools` does not have")
    return functions
