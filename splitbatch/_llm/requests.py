"""Turns the arguments of a call into plain prompts and request fields."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict
from itertools import cycle
from numbers import Integral
from typing import Any

from splitbatch.pooling_params import PoolingParams
from splitbatch.sampling_params import SamplingParams

Json = dict[str, Any]

_SAME_IN_A_REQUEST = """
    n best_of presence_penalty frequency_penalty repetition_penalty temperature top_p top_k min_p
    stop stop_token_ids ignore_eos max_tokens min_tokens skip_special_tokens
    include_stop_str_in_output truncate_prompt_tokens
"""
_CONSTRAINTS = ("json", "regex", "choice", "json_object")
_MAX_BIAS = 100


def prompt_list(prompts: Any, with_images: bool = False) -> list[Any]:
    """From one prompt, or from any iterable of them."""
    if isinstance(prompts, str | Mapping):
        prompts = [prompts]
    if hasattr(prompts, "columns"):  # pandas would give the columns' names
        raise TypeError("a table is not a list of prompts; give one of its columns, or use LLM.map")
    prompts = list(prompts)
    if prompts and isinstance(prompts[0], Integral):
        prompts = [prompts]
    return [_prompt(prompt, number, with_images) for number, prompt in enumerate(prompts)]


def _prompt(prompt: Any, number: int, with_images: bool) -> str | list[int] | Json:
    """Only a text with images stays a dict."""
    if isinstance(prompt, Mapping):
        given = {name for name, value in prompt.items() if value is not None}
        if others := given - {"prompt", "prompt_token_ids", "cache_salt", "multi_modal_data"}:
            raise ValueError(f"prompt {number} has {min(others)}, which is not supported")
        if data := prompt.get("multi_modal_data"):
            if not isinstance(data, Mapping):
                raise ValueError(f"prompt {number}'s multi_modal_data must be like {{'image': x}}")
            if not with_images:
                raise ValueError(f"prompt {number} has multi_modal_data, which only generate takes")
            if "prompt_token_ids" in given or not isinstance(prompt.get("prompt"), str):
                raise ValueError(f"prompt {number} has multi_modal_data, so it must be text")
            return {"prompt": prompt["prompt"], "multi_modal_data": data}
        prompt = prompt.get("prompt_token_ids" if "prompt_token_ids" in given else "prompt")
    if isinstance(prompt, str):
        return prompt
    ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if isinstance(ids, list | tuple) and (not ids or isinstance(ids[0], Integral)):
        return list(ids)
    raise TypeError(
        f"prompt {number} is neither text nor token ids, but {prompt!r:.80}; "
        "for messages, use LLM.chat"
    )


def conversation_list(messages: Any) -> list[list[Any]]:
    """From one list of messages, or from any iterable of such lists."""
    if isinstance(messages, str | Mapping):
        raise TypeError("chat takes a list of messages, or a list of such lists")
    messages = list(messages)
    if messages and (isinstance(messages[0], Mapping) or hasattr(messages[0], "role")):
        return [messages]
    for number, conversation in enumerate(messages):
        if isinstance(conversation, str) or not isinstance(conversation, Iterable):
            raise TypeError(f"chat {number} is not a list of messages, but {conversation!r:.80}")
    return [list(conversation) for conversation in messages]


def pair_list(queries: Any, documents: Any) -> list[tuple[str, str]]:
    """One query goes with every document, and several with one each."""
    queries, documents = prompt_list(queries), prompt_list(documents)
    if not all(isinstance(text, str) for text in (*queries, *documents)):
        raise TypeError("score takes texts, and not token ids")
    if len(queries) not in (1, len(documents)):
        raise ValueError(
            f"there are {len(queries)} queries and {len(documents)} documents; "
            "give one query, or one for each document"
        )
    return list(zip(cycle(queries), documents))


def pooling_settings(
    params: PoolingParams | Iterable[PoolingParams] | None, inputs: int, extra: Json
) -> list[Json]:
    """The fields of all inputs, or of each."""
    listed = list(params) if isinstance(params, Iterable) else [params or PoolingParams()]
    if not all(isinstance(each, PoolingParams) for each in listed):
        raise TypeError("pooling_params must be splitbatch's PoolingParams, or a list of them")
    if isinstance(params, Iterable) and len(listed) != inputs:
        raise ValueError(f"there are {inputs} inputs, but {len(listed)} pooling_params")
    return [
        {name: x for name, x in (*asdict(each).items(), *extra.items()) if x is not None}
        for each in listed
    ]


def settings_list(
    params: SamplingParams | Iterable[SamplingParams], prompts: int, extra: Json
) -> list[Json]:
    """The fields of all prompts, or of each."""
    if isinstance(params, SamplingParams):
        return [request_fields(params) | extra]
    params = list(params) if isinstance(params, Iterable) else [params]
    if not all(isinstance(each, SamplingParams) for each in params):
        raise TypeError("sampling_params must be splitbatch's SamplingParams, or a list of them")
    if len(params) != prompts:
        raise ValueError(f"there are {prompts} prompts, but {len(params)} sampling_params")
    return [request_fields(each) | extra for each in params]


def request_fields(params: SamplingParams) -> Json:
    """With the defaults too, so that the model's own do not take their place."""
    params.verify()
    constraint = params.structured_outputs or params.guided_decoding
    fields = {name: getattr(params, name) for name in _SAME_IN_A_REQUEST.split()}
    fields |= {
        "seed": None if params.seed == -1 else params.seed,
        "structured_outputs": constraint
        and {name: getattr(constraint, name) for name in _CONSTRAINTS},
        "logit_bias": params.logit_bias
        and {
            int(token): max(-_MAX_BIAS, min(bias, _MAX_BIAS))
            for token, bias in params.logit_bias.items()
        },
    }
    for name in ("logprobs", "prompt_logprobs"):
        if (count := getattr(params, name)) is not None:
            fields[name] = int(count)  # True is 1
    return {name: value for name, value in fields.items() if value is not None}


def job_options(
    template: str,
    system: str | None,
    choices: Iterable[str] | None,
    schema: Any,
    params: SamplingParams | None,
    fields: Json,
) -> Json:
    """Those of `map`. A field given by name wins over the same in `params`."""
    if not (isinstance(template, str) and isinstance(system, str | None)):
        raise TypeError("template and system must be text, in Jinja: 'Review: {{ text }}'")
    if isinstance(choices, str):
        raise TypeError("choices must be a list of strings, not one string")
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(params, SamplingParams | None):
        raise TypeError("sampling_params must be one of splitbatch's SamplingParams")
    given = request_fields(params) if params else {}
    url = str(fields.get("url", "chat"))
    if params and params.max_tokens is None and "completions" in url and "chat" not in url:
        given["n_predict"] = -1  # no limit, where the route's default would be 16
    if "logprobs" in given and "chat" in url:  # as a chat spells it
        given |= {"logprobs": True, "top_logprobs": given["logprobs"]}
    return {
        "template": template,
        "system": system,
        "choices": None if choices is None else list(choices),
        "schema": schema,
        "fields": given | fields,
    }


def tokenization_fields(arguments: Mapping[str, Any] | None) -> Json:
    """From vLLM's `tokenization_kwargs`."""
    fields = {name: value for name, value in (arguments or {}).items() if value is not None}
    if others := fields.keys() - {"truncate_prompt_tokens", "add_special_tokens"}:
        raise ValueError(
            f"tokenization_kwargs has {min(others)}, but only truncate_prompt_tokens and "
            "add_special_tokens are supported"
        )
    return fields
