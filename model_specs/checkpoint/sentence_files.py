"""Reads the files that sentence-transformers keeps beside a checkpoint."""

import json
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, NamedTuple, TypeVar, get_args

import msgspec

from model_specs.checkpoint.files import (
    CONFIG,
    MODULES,
    SENTENCE_CONFIG,
    TEXT_CONFIGS,
    Repository,
    read_json,
)
from model_specs.pooling import (
    HeadActivation,
    LabelLogits,
    Mode,
    Normalize,
    Projection,
    Step,
    TextForm,
)
from protocol.errors import UsageError

_T = TypeVar("_T")
_Size = Annotated[int, msgspec.Meta(ge=1, lt=1 << 31)]
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_WITH_CONFIG = ("Pooling", "Dense", "LogitScore")
_OLD_SWITCHES: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# Of the options that the library hands on to transformers: those that are followed, or change
# no output.
_KNOWN_OPTIONS = (
    *("add_generation_prompt", "max_length", "model_max_length"),
    *("logits_to_keep", "pad_to_multiple_of", "padding", "padding_side", "truncation"),
    *("trust_remote_code", "use_cache", "use_fast"),
)


class _Module(msgspec.Struct):
    path: str
    type: str

    @property
    def kind(self) -> str:
        """The library has moved its classes between packages, and kept their names."""
        is_theirs = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_theirs else self.type


class _Pooling(msgspec.Struct):
    pooling_mode: Mode | Annotated[tuple[Mode, ...], msgspec.Meta(min_length=1)] | None = None
    include_prompt: bool = True


class _Dense(msgspec.Struct):
    in_features: _Size
    out_features: _Size
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    module_input_name: str = "sentence_embedding"
    use_residual: bool = False


class _Settings(msgspec.Struct):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: _Size | None = None
    activation_fn: str | None = None


class _Text(msgspec.Struct):
    max_seq_length: _Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}
    processing_kwargs: dict[str, dict[str, Any]] = {}
    processor_kwargs: dict[str, Any] = {}
    config_kwargs: dict[str, Any] = {}
    tokenizer_args: dict[str, Any] = {}  # the earlier names of those two
    config_args: dict[str, Any] = {}

    @property
    def options(self) -> dict[str, Any]:
        """For transformers' config, tokenizer and chat template. The last of a name counts."""
        calls = (self.processing_kwargs.get(x, {}) for x in ("chat_template", "text", "common"))
        loads = self.config_kwargs, self.config_args, self.processor_kwargs, self.tokenizer_args
        return {name: value for each in (*loads, *calls) for name, value in each.items()}


class _Lengths(msgspec.Struct):
    max_length: _Size | None = None
    model_max_length: Annotated[int, msgspec.Meta(ge=1)] | None = None


class SentenceFiles(NamedTuple):
    is_cross_encoder: bool
    modes: tuple[Mode, ...]  # empty without a Pooling module
    steps: tuple[Step, ...]
    text: TextForm
    longest: int | None
    dimensions: int | None
    score_activation: str | None  # the name of a class


def read_sentence_files(model: Repository) -> SentenceFiles | None:
    """None for a model that has none. Refuses a module that the runtime would get wrong."""
    if not (modules := _modules(model)):
        return None
    settings = _read(model.folder / SENTENCE_CONFIG, _Settings)
    if settings.model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise _refusal(model, f"it is a {settings.model_type}, which gives no single dense vector")
    modes: tuple[Mode, ...] = ()
    steps: list[Step] = []
    pools_prompt = True
    for place, module in enumerate(modules):
        path = model.folder / module.path / CONFIG
        match module.kind:
            case "Transformer" if place == 0 and module.path in ("", "."):
                pass
            case "Pooling" if place == 1:
                modes, pools_prompt = _modes(path), _read(path, _Pooling).include_prompt
            case "LogitScore" if place == 1:
                steps.append(_read(path, LabelLogits))
            case "Dense" if modes:
                steps.append(_projection(model, module, _read(path, _Dense)))
            case "Normalize" if modes:
                steps.append(Normalize())
            case "Dropout":
                pass
            case _:
                raise _refusal(
                    model,
                    f"its module {place} is a {module.type}; a Transformer may be followed by "
                    "LogitScore, or by Pooling and then Dense and Normalize",
                )
    name = next((x for x in TEXT_CONFIGS if (model.folder / x).exists()), TEXT_CONFIGS[0])
    text = _read(model.folder / name, _Text)
    if others := sorted(text.options.keys() - _KNOWN_OPTIONS):
        raise _refusal(model, f"its {name} gives transformers the option {others[0]}")
    lengths = _convert(text.options, _Lengths, model.folder / name)
    return SentenceFiles(
        is_cross_encoder=settings.model_type == "CrossEncoder",
        modes=modes,
        steps=tuple(steps),
        text=_text_form(settings, text, pools_prompt),
        longest=lengths.max_length or lengths.model_max_length or text.max_seq_length,
        dimensions=settings.truncate_dim,
        score_activation=settings.activation_fn,
    )


def module_files(model: Repository) -> list[Path]:
    """The configs and weights in the modules' own folders."""
    folders = [model.folder / each.path for each in _modules(model) if each.kind in _WITH_CONFIG]
    paths = (folder / name for folder in folders for name in (CONFIG, *_WEIGHTS))
    return [path for path in paths if path.is_file()]


def projection_weights(model: Repository, folder: str) -> list[Path]:
    if paths := model.weight_files([f"{folder}/{name}" for name in _WEIGHTS]):
        return paths
    raise UsageError(f"model {model.name} has no weights in {folder}")


def _modules(model: Repository) -> list[_Module]:
    """Also fetches their configs."""
    if not model.has(MODULES):
        return []
    try:
        modules = msgspec.convert(json.loads((model.folder / MODULES).read_bytes()), list[_Module])
    except (OSError, ValueError, RecursionError) as error:
        raise UsageError(f"{model.folder / MODULES} is malformed: {error}") from error
    for module in modules:
        if module.path.startswith("/") or ".." in PurePosixPath(module.path).parts:
            raise _refusal(model, f"its module {module.path} lies outside its folder")
    configs = [f"{module.path}/{CONFIG}" for module in modules if module.kind in _WITH_CONFIG]
    model.fetch(configs)
    for name in configs:
        if not model.has(name):
            raise _refusal(model, f"it lacks {name}, which its {MODULES} names")
    return modules


def _read(path: Path, kind: type[_T]) -> _T:
    return _convert(read_json(path), kind, path)


def _convert(source: dict[str, Any], kind: type[_T], path: Path) -> _T:
    given = {key: value for key, value in source.items() if value is not None}
    try:
        json.dumps(given, ensure_ascii=False).encode()  # no tokenizer takes a lone surrogate
        return msgspec.convert(given, kind, strict=False)
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path} is malformed: {error}") from error


def _modes(path: Path) -> tuple[Mode, ...]:
    if named := _read(path, _Pooling).pooling_mode:
        return named if isinstance(named, tuple) else (named,)
    source = read_json(path)
    return tuple(mode for key, mode in _OLD_SWITCHES.items() if source.get(key)) or ("mean",)


def _projection(model: Repository, module: _Module, dense: _Dense) -> Projection:
    activation: Any = dense.activation_function.rpartition(".")[2]
    if activation not in get_args(HeadActivation):
        raise _refusal(model, f"{module.path} has the activation {dense.activation_function}")
    if dense.use_residual or dense.module_input_name == "token_embeddings":
        raise _refusal(model, f"{module.path} has a residual path, or projects every token")
    return Projection(
        name="linear",
        inputs=dense.in_features,
        outputs=dense.out_features,
        bias=dense.bias,
        activation=activation,
        folder=module.path,
    )


def _text_form(settings: _Settings, text: _Text, pools_prompt: bool) -> TextForm:
    prompts = {name: prompt or "" for name, prompt in settings.prompts.items()}
    return TextForm(
        prompts=tuple(sorted(prompts.items())),
        default_prompt=prompts.get(settings.default_prompt_name or "", ""),
        pools_prompt=pools_prompt,
        lower_case=text.do_lower_case,
        as_chat="message" in text.modality_config,
        generation_prompt=bool(text.options.get("add_generation_prompt")),
    )


def _refusal(model: Repository, cause: str) -> UsageError:
    return UsageError(f"the sentence-transformers model {model.name} cannot run: {cause}")
