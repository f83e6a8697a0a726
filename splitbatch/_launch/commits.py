"""The hub commits of a service that is started on its own, which it keeps in its home folder."""

import hashlib
import logging
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from model_specs.checkpoint.files import find_model
from protocol.config import Config

log = logging.getLogger(__name__)


def pin_service(config: Config) -> Config:
    """It keeps what it first found, as its peers have."""
    if config.pinned:
        return config
    with suppress(OSError):
        if pinned := tuple(_record(config).read_text().split()):
            log.info("keeping to %s; delete %s to move on", ", ".join(pinned), _record(config))
            return replace(config, pinned=pinned)
    if pinned := find_model(config).pinned:
        _remember(config, pinned)
    return replace(config, pinned=pinned)


def follow_cluster(config: Config, pinned: tuple[str, ...]) -> bool:
    """For a worker that was refused. True if its next start takes the cluster's commits."""
    ours, theirs = ([pin.rpartition("@")[0] for pin in pins] for pins in (config.pinned, pinned))
    moved = ours == theirs and config.pinned != pinned
    return moved and not config.revision and _remember(config, pinned)


def _remember(config: Config, pinned: tuple[str, ...]) -> bool:
    path = _record(config)
    try:
        path.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(mode=0o700, exist_ok=True)
        path.write_text("\n".join(pinned))
    except OSError:  # a worker needs no home that it can write to
        return False
    return True


def _record(config: Config) -> Path:
    asked = ascii((config.model, config.revision, config.adapter)).encode()
    return Path(config.home).expanduser() / "commits" / hashlib.sha256(asked).hexdigest()[:16]
