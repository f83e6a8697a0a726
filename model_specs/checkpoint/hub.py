"""Fetches a hub repository's files, all at one commit, and explains why it cannot."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from protocol.errors import UsageError

# huggingface_hub is imported where it is used: that is slow, and a folder needs none of it.


def could_name_repository(name: str) -> bool:
    return bool(re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name))


@cache
def commit_of(name: str, revision: str | None) -> str:
    """The commit at which its config is served. A mirror's listing may name another."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    try:
        try:
            path = hf_hub_download(name, "config.json", revision=revision)
        except RemoteEntryNotFoundError:
            path = hf_hub_download(name, "adapter_config.json", revision=revision)
        except LocalEntryNotFoundError:  # the hub is out of reach, so only the cache can tell
            cached = try_to_load_from_cache(name, "adapter_config.json", revision=revision)
            if not isinstance(cached, str):
                raise
            path = cached
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        raise _refusal(name, revision, error) from error
    return Path(str(path)).parent.name


@cache
def download(name: str, commit: str, patterns: Sequence[str]) -> Path:
    """The folder of that commit, with those of its files that match a pattern."""
    from huggingface_hub import snapshot_download

    try:
        return Path(str(snapshot_download(name, revision=commit, allow_patterns=list(patterns))))
    except Exception as error:
        raise _refusal(name, commit, error) from error


def is_listed(name: str, commit: str) -> bool:
    """Whether the cache knows the commit's files. If not, `download` may have left some out."""
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        return bool(get_cached_repo_tree(name, revision=commit))
    except errors.CachedRepoTreeNotFoundError:
        return False


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def _refusal(name: str, revision: str | None, error: Exception) -> UsageError:
    from huggingface_hub import constants, errors, get_token

    if is_offline():
        command = f"hf download {name}" + (f" --revision {revision}" if revision else "")
        return UsageError(
            f"model {name} is not a folder, HF_HUB_OFFLINE is set, and {constants.HF_HUB_CACHE} "
            f"lacks some or all of its files: fetch them with `{command}` where the hub is in reach"
        )
    token = "set HF_TOKEN to the token of an account that has access"
    if get_token():
        token = "check that your token (HF_TOKEN) is valid, and that its account has access"
    answer = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
    status = getattr(getattr(answer, "response", None), "status_code", None)
    if isinstance(answer, errors.GatedRepoError):
        return UsageError(f"model {name} is gated: accept its terms on its hub page, and {token}")
    if isinstance(answer, errors.RevisionNotFoundError):
        return UsageError(f"model {name} has no branch, tag or commit {revision} on the hub")
    if isinstance(answer, errors.RemoteEntryNotFoundError):
        return UsageError(
            f"model {name} has no config.json on the hub, so it is not in transformers' format"
        )
    if status in (401, 403, 404):
        return UsageError(
            f"model {name} is not a folder, and the hub does not show it (HTTP {status}). Either "
            f"the name or the path is mistyped, or the model is private or gated: then {token}"
        )
    cause = str(answer or error).strip().partition("\n")[0] or type(error).__name__
    return UsageError(
        f"model {name} is not a folder, and could not be fetched from the hub: {cause}"
    )
