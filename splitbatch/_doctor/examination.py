"""All the checks, in an order in which a fault is named before what follows from it."""

from collections.abc import Iterator

from msgspec.structs import replace

from jobs.input.images.paths import require_media_root
from model_specs.load import load_spec
from protocol.config import Config, Placement
from protocol.errors import UsageError
from protocol.host import count_cores
from splitbatch._doctor import gpus, storage
from splitbatch._doctor.compiler import check_compiler
from splitbatch._doctor.findings import Finding
from splitbatch._doctor.self_test import self_test
from splitbatch._doctor.weights import check_weights
from splitbatch._launch.devices import usable_gpus
from splitbatch._launch.placement import plan
from splitbatch._launch.preflight import check_launcher, check_model, require_key_off_loopback
from splitbatch._launch.reaper import Reaper, socket_parent


def examine(config: Config) -> Iterator[Finding]:
    names = [] if config.device == "cpu" else usable_gpus()
    placements = plan(config, names or ["cpu"], count_cores())
    basics = list(_check_basics(config, names))
    yield from basics
    yield from _check_options(config)
    with Reaper(socket_parent()) as reaper:
        yield from storage.check_home(config)
        yield from storage.check_redis(config, reaper)
        if config.model:
            yield from _check_model(config, placements)
        if not any(finding.status == "fault" for finding in basics):
            # Every GPU is tried. One device gets two probes if the options have ranks share it.
            devices = names or ["cpu"]
            if len(devices) == 1 and sum(placement.tp for placement in placements) > 1:
                devices = devices * 2
            on_this_host = replace(config, coordinator_url=None, api_key="self-test")
            yield from self_test(on_this_host, devices, reaper)


def _check_basics(config: Config, names: list[str]) -> Iterator[Finding]:
    if names:
        yield from gpus.check_driver()
        yield from check_compiler(quick=False)
        yield from gpus.check_gpus(names)
        yield from gpus.check_peer_access(names)
        if len(names) > 1:
            yield from storage.check_shared_memory()
    elif config.device == "cpu":
        yield Finding("driver", "ok", "--device cpu needs no driver and no compiler")
    else:
        yield from gpus.check_presence(config)


def _check_options(config: Config) -> Iterator[Finding]:
    for check in (require_media_root, check_launcher, require_key_off_loopback):
        try:
            check(config)
        except UsageError as error:
            yield Finding("options", "fault", str(error), "change the option that this names")


def _check_model(config: Config, placements: list[Placement]) -> Iterator[Finding]:
    try:
        check_model(config, placements)
    except UsageError as error:
        remedy = "check --model and the options that the message names; a gated one needs HF_TOKEN"
        yield Finding("model", "fault", str(error), remedy)
    else:
        yield Finding("model", "ok", f"{config.model} can be read, is supported, and fits")
        yield from check_weights(config, load_spec(config), quick=False)
