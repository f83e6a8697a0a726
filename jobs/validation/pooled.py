"""Validates the rows that ask for vectors or scores."""

import re
from difflib import get_close_matches
from functools import lru_cache
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from jobs.validation.costs import MAX_CHOICES
from jobs.validation.fields import Json, Natural, TokenId, invalid, quoted, unsupported
from jobs.validation.prompts import refuse_media
from jobs.validation.sampling import check_truncation
from protocol.errors import RowError
from protocol.requests import Chat, Pooling, Prompt, Sampling, Text, Tokens

EMBEDDINGS = "/v1/embeddings"
_MAX_REPEATED = 64 << 20  # characters of the query and the instruction, over all of a row's pairs
_ROUTE = re.compile(r"(?:https?://[^/]+)?/?(?:v[12]/)?(embeddings|rerank|score)/?")


class PooledBody(msgspec.Struct, kw_only=True):
    """The fields of all three routes."""

    model: str = ""
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    return_token_ids: bool = False
    use_activation: bool | None = None
    prompt_name: Annotated[str, Meta(max_length=256)] | None = None

    def prompts(self) -> list[Prompt]:
        raise NotImplementedError

    def pooling(self) -> Pooling:
        raise NotImplementedError

    def sampling(self) -> Sampling:
        """Greedy, so that a row which repeats another is computed once."""
        check_truncation(self.truncate_prompt_tokens)
        return Sampling(
            max_tokens=0,
            temperature=0.0,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            return_token_ids=self.return_token_ids,
            pooling=self.pooling(),
        )


class EmbeddingBody(PooledBody, kw_only=True):
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1, lt=2**31)] | None = None
    add_special_tokens: bool = True
    normalize: bool | None = None  # vLLM's earlier name for `use_activation`
    # vLLM's, which can only be what they always are here.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"

    def prompts(self) -> list[Prompt]:
        given = self.input
        if given and isinstance(given, list) and isinstance(given[0], str | list):
            _check_count("input", given)
            return [self._prompt(one, f"input[{at}]") for at, one in enumerate(given)]
        return [self._prompt(given, "input")]

    def pooling(self) -> Pooling:
        return Pooling(
            form=self.encoding_format,
            dimensions=self.dimensions,
            activation=self.normalize if self.use_activation is None else self.use_activation,
            prompt_name=self.prompt_name,
        )

    def _prompt(self, given: Any, param: str) -> Prompt:
        if given in ("", []):
            raise invalid(param, "is empty")
        if isinstance(given, str):
            return Text(given, self.add_special_tokens)
        try:
            return Tokens(msgspec.convert(given, list[TokenId], strict=False))
        except msgspec.ValidationError as error:
            raise invalid(param, f"must be text, token ids or a list of either: {error}") from None


class _PairsBody(PooledBody, kw_only=True):
    instruction: str | None = None

    def _pairs(self, queries: list[str], documents: list[str]) -> list[Prompt]:
        """One query goes with every document, and several with one each."""
        if len(queries) not in (1, len(documents)):
            raise invalid(
                "documents",
                f"has {len(documents)} texts, for {len(queries)} queries: give one "
                "query, or one for each document",
            )
        queries = queries * len(documents) if len(queries) == 1 else queries
        if sum(map(len, queries)) + len(self.instruction or "") * len(queries) > _MAX_REPEATED:
            message = "the query and instruction, repeated for each document, are past 64 MiB"
            raise RowError("limit_exceeded", message, "documents")
        return [
            Chat([{"role": "query", "content": query}, {"role": "document", "content": document}])
            for query, document in zip(queries, documents, strict=True)
        ]


class RerankBody(_PairsBody, kw_only=True):
    query: str
    documents: str | list[Any]
    top_n: Annotated[Natural, Meta(lt=2**31)] = 0
    return_documents: bool = True

    def prompts(self) -> list[Prompt]:
        return self._pairs([self.query], _texts("documents", self.documents))

    def pooling(self) -> Pooling:
        return Pooling(
            form="rerank",
            activation=self.use_activation,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
            top_n=self.top_n,
            return_documents=self.return_documents,
        )


class ScoreBody(_PairsBody, kw_only=True):
    """vLLM has had several names for each side."""

    queries: str | list[Any] | None = None
    text_1: str | list[Any] | None = None
    data_1: str | list[Any] | None = None
    documents: str | list[Any] | None = None
    text_2: str | list[Any] | None = None
    data_2: str | list[Any] | None = None
    items: str | list[Any] | None = None
    encoding_format: Literal["float"] = "float"  # vLLM's examples send it

    def prompts(self) -> list[Prompt]:
        queries = self._side("text_1", "queries", "data_1")
        return self._pairs(queries, self._side("text_2", "documents", "data_2", "items"))

    def pooling(self) -> Pooling:
        return Pooling(
            form="score",
            activation=self.use_activation,
            prompt_name=self.prompt_name,
            instruction=self.instruction,
        )

    def _side(self, *names: str) -> list[str]:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            problem = f"cannot go with {given[1]}" if given else f"or {names[1]} is missing"
            raise invalid((given or names)[0], problem)
        return _texts(given[0], getattr(self, given[0]))


BODIES: dict[str, type[PooledBody]] = {
    EMBEDDINGS: EmbeddingBody,
    "/v1/rerank": RerankBody,
    "/v1/score": ScoreBody,
}
# They would change the output, except at the values listed.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "activation": (),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "dimensions": (),
    "input_type": (),
    "instruction": (),
    "max_tokens_per_doc": (0,),
    "max_tokens_per_query": (0,),
    "messages": (),
    "mm_processor_kwargs": ({},),
    "truncation_side": ("right",),
}
# The same for other services and libraries, with our field for each.
_SPELT_OTHERWISE = {
    "embedding_type": "encoding_format",
    "embedding_types": "encoding_format",
    "normalize_embeddings": "normalize",
    "normalized": "normalize",
    "output_dimension": "dimensions",
    "output_dimensionality": "dimensions",
    "output_dtype": "encoding_format",
    "raw_scores": "use_activation",
    "truncate_dim": "dimensions",
}


def route(row: Json, fields: Json) -> str | None:
    """The row's route if it is one of these, by its url or else by its fields."""
    if (url := row.get("url")) is not None:
        match = _ROUTE.fullmatch(url.strip()) if isinstance(url, str) else None
        return f"/v1/{match[1]}" if match else None
    if "messages" in fields or "prompt" in fields:
        return None
    if "input" in fields and not fields.keys().isdisjoint({"encoding_format", "dimensions"}):
        return EMBEDDINGS
    if "query" in fields and "documents" in fields:
        return "/v1/rerank"
    return None if fields.keys().isdisjoint({"text_1", "queries", "data_1"}) else "/v1/score"


def refuse_if_it_matters(name: str, value: Any) -> None:
    """For a field that the row's route does not have."""
    if name in _REFUSED and value not in _REFUSED[name]:
        raise unsupported(name, f"{name}={quoted(value)} on this route")
    if name in _SPELT_OTHERWISE and value not in ("float", ["float"]):
        message = f"{name} is not supported; the nearest field is {_SPELT_OTHERWISE[name]}"
        raise RowError("unsupported_parameter", message, name)


@lru_cache(256)
def with_near_miss(name: str, kind: type[PooledBody]) -> str:
    meant = get_close_matches(name[:80], kind.__struct_fields__, n=1, cutoff=0.75)
    return f"{name} (did you mean {meant[0]}?)" if meant else name


def _texts(param: str, given: str | list[Any]) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not texts:
        raise invalid(param, "is empty")
    _check_count(param, texts)
    return [_text(f"{param}[{at}]", text) for at, text in enumerate(texts)]


def _text(param: str, given: Any) -> str:
    """Cohere and Jina also take a document as an object."""
    match given:
        case str(text):
            return text
        case {"text": str(text)}:
            refuse_media(given, param)
            return text
        case {"content": _}:
            raise unsupported(param, f"{param}: a list of content parts")
    raise invalid(param, f"must be text, not {quoted(given)}")


def _check_count(param: str, given: list[Any]) -> None:
    if len(given) > MAX_CHOICES:
        message = f"{param} has {len(given)} items, past the limit of {MAX_CHOICES}"
        raise RowError("limit_exceeded", message, param)
