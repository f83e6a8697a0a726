"""Finds the files of a model and of its adapter, by folder or by hub name, as transformers does."""

import difflib
import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from model_specs.checkpoint import hub
from protocol.config import Config
from protocol.errors import UsageError

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
# sentence-transformers' list of modules, its settings for the model, and those for the input.
MODULES, SENTENCE_CONFIG = "modules.json", "config_sentence_transformers.json"
TEXT_CONFIGS = tuple(  # the first that exists counts; early versions named it after the family
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
)
# Only what is read, so that a cache that transformers has filled serves offline.
SMALL_FILES = (
    *(CONFIG, ADAPTER_CONFIG, "generation_config.json", "hf_quant_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *(MODULES, SENTENCE_CONFIG, *TEXT_CONFIGS),
)
# Of a model with a tower. Before chat_template.jinja, its processor had a template file of its own.
PROCESSOR_TEMPLATE = "chat_template.json"
IMAGE_FILES = ("processor_config.json", "preprocessor_config.json", PROCESSOR_TEMPLATE)
# What transformers builds a tokenizer from, where there is no tokenizer.json.
_VOCABULARIES = ("tokenizer.model", "vocab.json", "vocab.txt", "sentencepiece.bpe.model")
VOCABULARY_FILES = (*_VOCABULARIES, "merges.txt")
# The first that exists is read: beside model.safetensors, shards are those of an older save.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_LFS_POINTER = b"version https://git-lfs"


class Repository(NamedTuple):
    """A folder, or one commit on the hub. Its config and tokenizer are in `folder`."""

    name: str
    folder: Path
    commit: str | None = None

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def fetch(self, files: Sequence[str]) -> None:
        """Leaves out those that the repository does not have."""
        if self.commit and not all(map(self.has, files)):
            hub.download(self.name, self.commit, tuple(files))

    def weight_files(self, candidates: Sequence[str] = ()) -> list[Path]:
        """Fetches those of the first candidate that exists. Empty if there are none."""
        if not candidates:
            named = read_json(self.folder / CONFIG).get("transformers_weights")
            candidates = [named] if named and isinstance(named, str) else _WEIGHTS
        for name in candidates:
            if not self.has(name):  # with its index, as the hub warns when nothing matches
                self.fetch([name, f"{name}.index.json"])
            if self.has(name):
                names = _shards(self.folder / name) if name.endswith(".json") else [name]
                self.fetch(names)
                return [self.folder / each for each in names]
        return []


class ModelFiles(NamedTuple):
    base: Repository
    adapter: Repository | None = None

    @property
    def repositories(self) -> list[Repository]:
        return [self.adapter, self.base] if self.adapter else [self.base]

    @property
    def folders(self) -> list[Path]:
        """Where to look for the tokenizer and the generation config. An adapter's own win."""
        return [repository.folder for repository in self.repositories]

    @property
    def pinned(self) -> tuple[str, ...]:
        """The value of `Config.pinned` that leads to these very files."""
        return tuple(f"{each.name}@{each.commit}" for each in self.repositories if each.commit)

    def weights(self) -> list[Path]:
        if paths := self.base.weight_files():
            return paths
        raise UsageError(f"model {self.base.name} has no weights: none of {', '.join(_WEIGHTS)}")

    def adapter_weights(self) -> list[Path]:
        """Empty if there is no adapter."""
        paths = self.adapter.weight_files(_ADAPTER_WEIGHTS) if self.adapter else []
        if self.adapter and not paths:
            raise UsageError(
                f"{self.adapter.name} has an {ADAPTER_CONFIG}, but no {_ADAPTER_WEIGHTS[0]}; "
                "if the adapter is merged into the weights already, remove that config"
            )
        return paths


def find_model(config: Config) -> ModelFiles:
    """Fetches all but the weights."""
    if not config.model:
        raise UsageError("no model is set: pass --model with a hub name or a folder")
    pins = dict(pin.rpartition("@")[::2] for pin in config.pinned)
    model = _repository(config.model, config.revision, pins)
    if config.revision and not model.commit:
        raise UsageError(f"--revision is for a hub model, but {config.model} is a folder")
    if config.adapter:
        adapter = _repository(config.adapter, None, pins)
        if not adapter.has(ADAPTER_CONFIG):
            raise UsageError(f"--adapter {config.adapter} has no {ADAPTER_CONFIG}")
        if not (model.has(ADAPTER_CONFIG) and model.folder.samefile(adapter.folder)):
            return ModelFiles(_without_adapter(model), adapter)
    if not model.has(ADAPTER_CONFIG):
        return ModelFiles(model)
    # Some trainers copy config.json beside an adapter. On the hub, weights beside one have it
    # merged in more often than not, and transformers too goes to the base that it names.
    if not model.commit and model.has(CONFIG) and any(map(model.has, _WEIGHTS)):
        return ModelFiles(model, model)
    return ModelFiles(_base_of(model, pins), model)


def model_folder(model: str, weights: bool = False) -> Path:
    """The folder with a model's config and tokenizer, and its weights if asked for."""
    files = find_model(Config(model=model))
    if weights:
        files.weights()
    return files.base.folder


def _repository(name: str, revision: str | None, pins: dict[str, str]) -> Repository:
    folder = Path(os.path.expanduser(name))
    if not os.path.isdir(folder):
        if os.path.exists(folder) or not hub.could_name_repository(name):
            raise UsageError(_no_folder(name, folder))
        commit = hub.commit_of(name, pins.get(name, revision))
        found = Repository(name, hub.download(name, commit, SMALL_FILES), commit)
        if not found.has("tokenizer.json"):
            found.fetch(VOCABULARY_FILES)
        return found
    if not any(os.path.lexists(folder / file) for file in (CONFIG, ADAPTER_CONFIG)):
        patterns = (f"*/{CONFIG}", f"*/{ADAPTER_CONFIG}", f"snapshots/*/{CONFIG}")
        inside = sorted(path.parent for pattern in patterns for path in folder.glob(pattern))
        hint = f"; did you mean {inside[-1]}?" if inside else ""
        raise UsageError(f"model {name} has no {CONFIG}{hint}")
    for file in (*SMALL_FILES, *VOCABULARY_FILES, *_WEIGHTS, *_ADAPTER_WEIGHTS):
        # As in a snapshot that was copied out of the hub's cache. It must not count as absent.
        if (path := folder / file).is_symlink() and not path.exists():
            raise UsageError(f"{path} is a link to a file that is missing")
    return Repository(name, folder)


def _no_folder(name: str, path: Path) -> str:
    if os.path.exists(path):
        return f"model {name} is a file; name the folder that has its {CONFIG}, or a hub model"
    close = difflib.get_close_matches(path.name, [each.name for each in path.parent.glob("*/")], 1)
    hint = f"; did you mean {path.parent / close[0]}?" if close else ""
    return f"model {name} is not a folder, and is not in the form of a hub name{hint}"


def _base_of(adapter: Repository, pins: dict[str, str]) -> Repository:
    settings = read_json(adapter.folder / ADAPTER_CONFIG)
    name, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    remedy = f"pass the base as --model, with --adapter {adapter.name}"
    if not name or not isinstance(name, str) or not isinstance(revision, str | None):
        raise UsageError(f"{adapter.name} is an adapter that names no base model; {remedy}")
    try:
        return _without_adapter(_repository(name, revision, pins))
    except (UsageError, OSError, ValueError) as error:  # the last two: a name that is no path
        raise UsageError(
            f"{adapter.name} is an adapter, whose base cannot be used: {error}. You can {remedy}"
        ) from error


def _without_adapter(base: Repository) -> Repository:
    if base.has(ADAPTER_CONFIG):
        raise UsageError(f"{base.name} has an adapter of its own, and only one can be merged")
    return base


def _shards(index: Path) -> list[str]:
    files = read_json(index).get("weight_map")
    if not (files and isinstance(files, dict) and all(type(x) is str for x in files.values())):
        raise UsageError(f"{index} has no weight_map from tensors to files")
    return sorted(set(files.values()))


def first_with(folders: Sequence[Path], *patterns: str) -> Path | None:
    """The first folder that has a file which matches any of the patterns."""
    return next((each for each in folders for name in patterns if any(each.glob(name))), None)


def tokenizer_folder(folders: Sequence[Path]) -> Path:
    if folder := first_with(folders, "tokenizer.json", *_VOCABULARIES):
        return folder
    raise UsageError(
        f"the model in {folders[0]} has no tokenizer.json, tokenizer.model or vocab.json; "
        "save its tokenizer there too"
    )


def refuse_lfs_pointer(path: Path) -> None:
    """What a clone has in place of each large file, if Git LFS is not installed."""
    with suppress(OSError), path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise UsageError(f"{path} is a Git LFS pointer; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    """The object in one of a model's JSON files; empty if the model has no such file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        refuse_lfs_pointer(path)
        raise UsageError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold a JSON object")
    return content
