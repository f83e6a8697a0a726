"""Decides whether a model generates, embeds or scores, and how it pools if it does."""

from pathlib import PurePath
from typing import Any

from msgspec.structs import replace

from model_specs.checkpoint import hub
from model_specs.checkpoint.files import (
    MODULES,
    ModelFiles,
    Repository,
    first_with,
    read_json,
    tokenizer_folder,
)
from model_specs.checkpoint.sentence_files import SentenceFiles, read_sentence_files
from model_specs.encoders import ENCODERS, classifier
from model_specs.families import FAMILIES
from model_specs.pooling import (
    LabelLogits,
    Mode,
    Normalize,
    PoolingSpec,
    Projection,
    Step,
    TextForm,
)
from model_specs.spec import ModelSpec
from protocol.config import Config
from protocol.errors import UsageError

_NO_FILES = SentenceFiles(False, (), (), TextForm(), None, None, None)
_BARE = "the model has no sentence-transformers files"


def is_scorer(source: dict[str, Any]) -> bool:
    """Whether config.json describes a classifier with a single output, as a cross-encoder is."""
    labels = source.get("id2label")
    count = len(labels) if isinstance(labels, dict) else source.get("num_labels")
    return count == 1 and _architecture(source).endswith("ForSequenceClassification")


def require_family(config: Config, files: ModelFiles, source: dict[str, Any]) -> None:
    """For a model that transformers' code would run, with which it can only generate."""
    found = None if config.task == "generate" else read_sentence_files(files.base)
    if config.task in ("embed", "score") or is_scorer(source) or (found and found.modes):
        raise UsageError(
            f"model {files.base.name} has the model_type {source.get('model_type')}, but embedding "
            f"and scoring need our own code, for {', '.join([*ENCODERS, *FAMILIES])}"
        )


def with_task(
    config: Config, files: ModelFiles, source: dict[str, Any], spec: ModelSpec
) -> ModelSpec:
    """`spec` is of the model's layers. This adds the pooling, and the longest input for it."""
    model = files.base.name
    if config.task == "generate":
        if spec.encoder or is_scorer(source):
            raise UsageError(f"model {model} is a {_architecture(source)}, which cannot generate")
        return spec
    if spec.fallback:
        return spec
    found = read_sentence_files(files.base)
    _refuse_adapters_modules(files, found)
    pooling = _pooling(config, files, source, spec, found or _NO_FILES)
    if pooling is None:
        return spec
    if config.task not in ("auto", pooling.task):
        raise UsageError(f"model {model} is made to {pooling.task}, and not to {config.task}")
    notes = spec.notes
    if pooling.scores_by_logits and not found:
        notes += (f"{_BARE}, so it scores by the logits of yes and no, as Qwen3-Reranker does",)
    if pooling.generates:
        return replace(spec, pooling=pooling, notes=notes)
    if pooling.task == "embed" and not (found and found.modes):
        _refuse_partial_cache(files.base)
        token = "the mean of its tokens'" if spec.encoder else "its last token's, at unit length"
        notes += (f"{_BARE}, so a vector is {token}",)
    longest = config.max_model_len or (found and found.longest) or _tokenizer_limit(files)
    context = min(spec.context, longest or spec.context)
    unused = *spec.unused_tensors, "lm_head.*"
    return replace(spec, pooling=pooling, context=context, notes=notes, unused_tensors=unused)


def _refuse_partial_cache(model: Repository) -> None:
    """transformers never fetches the files that say how to pool, so its cache lacks them."""
    if model.commit and not hub.is_listed(model.name, model.commit):
        raise UsageError(
            f"the hub's cache cannot tell whether {model.name} has a {MODULES}, which says how to "
            f"pool: run `hf download {model.name}` where the hub is in reach, or, if it has none, "
            f"pass --model {model.folder}"
        )


def _refuse_adapters_modules(files: ModelFiles, found: SentenceFiles | None) -> None:
    """The base's modules run, but sentence-transformers would take those beside the adapter."""
    if files.adapter is None or files.adapter == files.base:
        return
    own = read_sentence_files(files.adapter)
    if own and (own != found or any(isinstance(step, Projection) for step in own.steps)):
        raise UsageError(
            f"the adapter {files.adapter.name} has sentence-transformers modules or prompts of its "
            "own; merge it with PEFT's merge_and_unload(), save that model and run it"
        )


def _pooling(
    config: Config,
    files: ModelFiles,
    source: dict[str, Any],
    spec: ModelSpec,
    found: SentenceFiles,
) -> PoolingSpec | None:
    modes: tuple[Mode, ...] = found.modes or ("lasttoken",)
    steps, scores = found.steps, found.is_cross_encoder or not found.modes
    if found.modes or found.steps:
        pass
    elif is_scorer(source) and spec.encoder:
        modes, steps = ("cls",), classifier(source["model_type"], spec.hidden_size)
    elif is_scorer(source):
        steps = (Projection(name="score", inputs=spec.hidden_size, outputs=1, bias=False),)
    elif found.is_cross_encoder:
        raise UsageError(
            f"model {files.base.name} is a cross-encoder with several labels, and a reranker "
            "has one"
        )
    elif spec.encoder:
        modes, scores = ("mean",), False
    elif config.task == "embed":
        steps, scores = (Normalize(),), False
    elif config.task == "score" or _is_qwen_reranker(config, source):
        steps = (_yes_and_no(files),)
    else:
        return None
    size = _size(files.base.name, spec, len(modes) * spec.hidden_size, steps)
    if not scores:
        normalizes = steps[-1:] == (Normalize(),)
        return PoolingSpec(
            task="embed",
            modes=modes,
            steps=steps[: len(steps) - normalizes],
            size=size,
            activation=normalizes,
            dimensions=min(found.dimensions or size, size) % size or None,
            text=found.text,
        )
    if size != 1:
        raise UsageError(f"model {files.base.name} gives {size} scores, and a reranker gives one")
    return PoolingSpec(
        task="score",
        modes=modes,
        steps=steps,
        size=1,
        activation=_has_sigmoid(files.base.name, source, found),
        text=found.text,
        generates=isinstance(steps[0], LabelLogits) and config.task == "auto",
        is_qwen_reranker=not found.is_cross_encoder and _is_qwen_reranker(config, source),
    )


def _size(model: str, spec: ModelSpec, size: int, steps: tuple[Step, ...]) -> int:
    for step in steps:
        if isinstance(step, Projection):
            if step.inputs != size:
                raise UsageError(
                    f"{step.folder} of {model} takes {step.inputs} values, and would get {size}"
                )
            size = step.outputs
        elif isinstance(step, LabelLogits):
            tokens = step.true_token_id, step.false_token_id or 0
            if spec.encoder or not all(0 <= token < spec.vocab_size for token in tokens):
                raise UsageError(f"model {model} has no logits for the tokens that it scores by")
            size = 1
    return size


def _architecture(source: dict[str, Any]) -> str:
    classes = source.get("architectures")
    return str(classes[0] if classes and isinstance(classes, list) else source.get("model_type"))


def _is_qwen_reranker(config: Config, source: dict[str, Any]) -> bool:
    """Its first revisions have the files of a chat model, so only its name tells."""
    return source.get("model_type") == "qwen3" and "rerank" in PurePath(config.model).name.lower()


def _yes_and_no(files: ModelFiles) -> LabelLogits:
    folder = tokenizer_folder(files.folders)
    match read_json(folder / "tokenizer.json"):
        case {"model": {"vocab": {"yes": int(yes), "no": int(no)}}}:
            return LabelLogits(yes, no)
    raise UsageError(
        f"model {files.base.name} would score by its tokens yes and no, which its "
        "tokenizer.json does not have"
    )


def _has_sigmoid(model: str, source: dict[str, Any], found: SentenceFiles) -> bool:
    """sentence-transformers has kept the name of the activation in three places."""
    nested = source.get("sentence_transformers")
    named = (
        found.score_activation
        or (nested.get("activation_fn") if isinstance(nested, dict) else None)
        or source.get("sbert_ce_default_activation_function")
        or "Sigmoid"
    )
    if (name := str(named).rpartition(".")[2]) not in ("Sigmoid", "Identity"):
        raise UsageError(f"the scores of {model} pass through {named}, which is not supported")
    return name == "Sigmoid"


def _tokenizer_limit(files: ModelFiles) -> int | None:
    folder = first_with(files.folders, "tokenizer_config.json")
    limit = read_json(folder / "tokenizer_config.json").get("model_max_length") if folder else None
    return limit if isinstance(limit, int) and limit > 1 else None
