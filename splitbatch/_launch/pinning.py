"""Holds a cluster to the hub commits that it began with, through restarts and resumes."""

import logging
from collections.abc import Callable

from msgspec.structs import replace

from jobs.records import Job
from jobs.store import JobStore
from model_specs.checkpoint.files import find_model
from model_specs.checkpoint.fingerprint import earlier_commit, fingerprint
from protocol.config import Config
from protocol.errors import UsageError
from splitbatch._launch.home import Home

log = logging.getLogger(__name__)


def pin_commits(config: Config) -> Config:
    """With this config, any process finds the same files, whatever the hub gets meanwhile."""
    return replace(config, pinned=find_model(config).pinned)


def pin_to_job(config: Config, resumes: Callable[[Job], bool]) -> Config:
    """Takes the commits of the latest job on this model that is to go on, if there is one."""
    if config.pinned or not (newest := find_model(config).pinned):
        return config
    for job in JobStore(Home(config.home).path).jobs():
        spec = job.spec
        if (spec.model, spec.revision) != (config.model, config.revision) or not resumes(job):
            continue
        begun = replace(config, pinned=spec.pinned or earlier_commit(config, spec.fingerprint))
        try:
            if fingerprint(begun) != spec.fingerprint:
                continue
        except UsageError as error:
            log.warning("job %s cannot go on with the commit that it had: %s", job.id, error)
            continue
        if begun.pinned != newest:
            log.info("the hub has moved on; job %s keeps to %s", job.id, ", ".join(begun.pinned))
        return begun
    return config
