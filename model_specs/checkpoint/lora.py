"""A LoRA adapter as PEFT saves it: its settings, and the names of its tensors."""

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from model_specs.checkpoint.files import ADAPTER_CONFIG, CONFIG, ModelFiles, read_json
from model_specs.checkpoint.multimodal import spellings, tensor_name, text_config
from model_specs.checkpoint.tensor_index import read_index
from protocol.errors import UsageError

_Rank = Annotated[int, Meta(ge=1, lt=1 << 31)]
_Tokens = tuple[Annotated[int, Meta(ge=0, lt=1 << 31)], ...]
_Alpha = Annotated[float, Meta(gt=-1e30, lt=1e30)]

# Settings under which an adapter is more than a change of the base's matrices by B @ A.
_NOT_MERGED = {
    "alora_invocation_tokens": "applies only after certain tokens",
    "arrow_config": "routes between several adapters",
    "kasa_config": "changes its base by an SVD",
    "layer_replication": "repeats layers",
    "use_bdlora": "has block-diagonal factors",
    "use_qalora": "pools its inputs",
}
# The others, such as PiSSA, OLoRA and LoftQ, also change the base, and do not save that change.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_Layout = Literal["rank_major", "grouped_by_expert"]


class _Stack(msgspec.Struct):
    layout: _Layout = msgspec.field(name="lora_B_layout")


class _Stacks(msgspec.Struct):
    parameters: dict[str, _Stack]


class _Unsloth(msgspec.Struct):
    """What Unsloth adds to the settings, or to their `auto_mapping`."""

    unsloth_fixed: bool = False
    layout: _Layout | None = msgspec.field(name="lora_B_layout", default=None)
    stacks: _Stacks | None = msgspec.field(name="unsloth_fused_expert_lora", default=None)


class Lora(msgspec.Struct, frozen=True, kw_only=True):
    r: _Rank = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    use_dora: bool = False
    target_modules: str | tuple[str, ...] = ()
    modules_to_save: tuple[str, ...] = ()
    target_parameters: tuple[str, ...] = ()
    rank_pattern: dict[str, _Rank] = {}
    alpha_pattern: dict[str, _Alpha] = {}
    trainable_token_indices: _Tokens | dict[str, _Tokens] = ()  # the embeddings', or by module
    # The stacked parameters whose B has its columns by expert, where PEFT has them by rank.
    by_expert: tuple[str, ...] = ()

    @property
    def patterns(self) -> list[str]:
        """Of the modules that it changes, in the form that quantization configs have."""
        targets = self.target_modules
        if isinstance(targets, str):
            targets = ("Linear" if targets == "all-linear" else f"re:({targets})$",)
        return [*targets, *self.modules_to_save, *self.target_parameters]

    def tokens(self, module: str) -> tuple[int, ...]:
        """Those whose rows it trained. A tied head has the same as the embeddings."""
        tokens = self.trainable_token_indices
        if isinstance(tokens, tuple):
            return tokens
        by_name = {key.rpartition(".")[2]: each for key, each in tokens.items()}
        return by_name.get(module.rpartition(".")[2], by_name.get("embed_tokens", ()))

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        """What B @ A is multiplied by."""
        alpha: float = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / float(self.rank(module) ** (0.5 if self.use_rslora else 1))


def _for_module(patterns: dict[str, Any], module: str, default: Any) -> Any:
    names = [*spellings(module), module.removeprefix("model.")]
    matches = (
        x for key, x in patterns.items() for name in names if re.match(rf"(.*\.)?({key})$", name)
    )
    return next(matches, default)


def read_lora(files: ModelFiles) -> Lora:
    """Refuses an adapter that cannot be merged."""
    assert files.adapter
    folder = files.adapter.folder
    path = folder / ADAPTER_CONFIG
    source = {key: value for key, value in read_json(path).items() if value is not None}
    family = read_json(files.base.folder / CONFIG).get("model_type")
    if cause := _not_merged(source, family):
        raise UsageError(
            f"the adapter in {folder} cannot be merged at load, as it {cause}; "
            "if PEFT's merge_and_unload() can merge it, save that model and run it"
        )
    try:
        lora = msgspec.convert(
            source | {"by_expert": _by_expert(source, family)}, Lora, strict=False
        )
        for pattern in (*lora.rank_pattern, *lora.alpha_pattern):
            re.compile(rf"(.*\.)?({pattern})$")
    except (msgspec.ValidationError, re.error, UnicodeError) as error:
        raise UsageError(f"{path} is malformed: {error}") from error
    return lora


def _by_expert(source: dict[str, Any], family: object) -> tuple[str, ...]:
    """Unsloth trained experts so, except Granite's, until it began to record the layout."""
    marks = msgspec.convert(
        msgspec.convert(source.get("auto_mapping", {}), dict) | source, _Unsloth
    )
    if marks.stacks:
        layouts = marks.stacks.parameters.items()
        return tuple(name for name, stack in layouts if stack.layout == "grouped_by_expert")
    is_early = marks.unsloth_fixed and not marks.layout and family != "granitemoe"
    return ("gate_up_proj", "down_proj") if is_early or marks.layout == "grouped_by_expert" else ()


def _not_merged(source: dict[str, Any], family: object) -> str | None:
    if (kind := source.get("peft_type")) != "LORA":
        return f"has the peft_type {kind}, and not LORA"
    if (task := source.get("task_type", "CAUSAL_LM")) not in ("CAUSAL_LM", "FEATURE_EXTRACTION"):
        return f"has the task_type {task}, and not CAUSAL_LM or FEATURE_EXTRACTION"
    if (start := source.get("init_lora_weights")) not in _PLAIN_STARTS:
        return f"belongs to a base that init_lora_weights {start} has changed"
    version = [int(part) for part in re.findall(r"\d{1,9}", str(source.get("peft_version")))]
    # Before 0.19, PEFT took all stacked matrices for [experts, inputs, outputs], as gpt-oss's are.
    upright = version >= [0, 20] or (family == "gpt_oss" and version < [0, 19])
    if source.get("target_parameters") and not upright:
        return "has target_parameters from before PEFT 0.20, which may lie either way round"
    return next((f"{does} ({key})" for key, does in _NOT_MERGED.items() if source.get(key)), None)


def plain_name(stored: str) -> str:
    """A tensor's name without the wrappers that PEFT puts around the model and its modules."""
    stored = tensor_name(stored.removeprefix("base_model.model."))
    return re.sub(r"\.(default|modules_to_save|base_layer|token_adapter)(?=\.|$)", "", stored)


def model_config(files: ModelFiles) -> dict[str, Any]:
    """The base's config.json, with the vocabulary of an adapter that saved resized embeddings."""
    source = text_config(read_json(files.base.folder / CONFIG))
    for path in files.adapter_weights():
        for name, entry in read_index(path).items() if path.suffix == ".safetensors" else ():
            if plain_name(name) == "model.embed_tokens.weight" and entry.shape:
                source["vocab_size"] = entry.shape[0]
    return source
