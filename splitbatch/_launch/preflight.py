"""What is settled before any process starts: the groups, refusals, and fetching weights once."""

import logging

from msgspec.structs import replace

from jobs.input.images.paths import require_media_root
from model_specs.checkpoint.files import find_model, tokenizer_folder
from model_specs.checkpoint.fingerprint import fingerprint
from model_specs.checkpoint.generation import sampling_warnings
from model_specs.formats.precision import check_format, widen_without_fp8
from model_specs.load import load_spec
from model_specs.sharding import rank_heads
from model_specs.sizes.memory import check_fits
from model_specs.sparse_patterns import load_patterns
from protocol.config import Config, Placement
from protocol.errors import UsageError
from protocol.extras import require_extra
from protocol.host import count_cores
from protocol.sockets import is_private
from splitbatch._doctor.compiler import check_compiler
from splitbatch._doctor.findings import refuse_faults
from splitbatch._doctor.gpus import check_driver
from splitbatch._doctor.weights import check_weights
from splitbatch._launch.devices import describe, find_devices
from splitbatch._launch.on_ray import reservations
from splitbatch._launch.on_ray import settings as ray_settings
from splitbatch._launch.placement import plan

log = logging.getLogger(__name__)


def plan_cluster(config: Config) -> tuple[Config, list[Placement]]:
    require_media_root(config)
    config, placements = plan_groups(config)
    warn_of_sampling_defaults(config)
    if config.reproducible and not config.template_date:
        _warn_if_the_date_is_printed(config)
    return config, placements


def plan_groups(config: Config) -> tuple[Config, list[Placement]]:
    """Also settles the config's device, on which the meaning of `--dtype auto` depends."""
    check_launcher(config)
    placements = _plan_on_ray(config) if config.launcher == "ray" else _plan_here(config)
    check_model(config, placements)
    return replace(config, device="cpu" if "cpu" in placements[0].devices else "cuda"), placements


def check_launcher(config: Config) -> None:
    if config.ray_address and config.launcher != "ray":
        raise UsageError("--ray-address needs --launcher ray")
    if config.kv_transport == "nixl" and not config.ray_address:
        require_extra("nixl", "--kv-transport nixl")


def _plan_here(config: Config) -> list[Placement]:
    return plan(config, find_devices(config), count_cores(), load_spec(config).generates)


def _plan_on_ray(config: Config) -> list[Placement]:
    """Leaves this process connected to the cluster of `ray_address`, if there is one."""
    ray_settings.prepare(config)
    if not config.ray_address:
        return reservations.leave_gpus_to_ray(_plan_here(config))
    if config.advertise_host:
        raise UsageError("--advertise-host names one host, so it cannot go with --ray-address")
    from splitbatch._launch.on_ray import driver

    driver.connect(config.ray_address)
    placements = reservations.plan_on(config, driver.nodes(), load_spec(config).generates)
    return reservations.leave_gpus_to_ray(placements)


def check_model(config: Config, placements: list[Placement]) -> None:
    spec = load_spec(config)
    tokenizer_folder(find_model(config).folders)
    load_patterns(config, spec)
    for placement in placements:
        rank_heads(spec.heads, spec.kv_heads, placement.tp, 0)
    # The devices of another Ray cluster are known only to its workers, which check for themselves.
    here = [] if config.ray_address else placements
    ranks = dict.fromkeys(
        (name, each.memory_share, each.tp) for each in here for name in each.devices
    )
    devices = [(device, tp) for name, part, tp in ranks if (device := describe(name, part))]
    specs = [widen_without_fp8(config, spec, device) for device, _ in devices]
    # The notes come first, since one can explain why the model then does not fit.
    for note in dict.fromkeys(note for each in (spec, *specs) for note in each.notes):
        log.info("note: %s", note)
    for (device, tp), own in zip(devices, specs, strict=True):
        check_format(config, own, device)  # first, since no TP size would help
        check_fits(config, own, tp, device, groups=len(placements))


def check_machine(config: Config, placements: list[Placement]) -> None:
    """The doctor's quick checks. They refuse only what could not work."""
    if config.ray_address:  # each worker checks its own node
        return
    spec = load_spec(config)
    if "cpu" not in placements[0].devices:
        refuse_faults(check_driver())
        if all(size.bit_count() == 1 for size in spec.head_sizes):  # others have no kernels
            refuse_faults(check_compiler(quick=True))
    refuse_faults(check_weights(config, spec, quick=True))


def warn_of_sampling_defaults(config: Config) -> None:
    """For the command that takes in rows. Its children's warnings would be shown again."""
    for warning in sampling_warnings(config):
        log.warning("%s", warning)


def _warn_if_the_date_is_printed(config: Config) -> None:
    from tokenization.chat_template import ChatTemplate

    if "strftime_now" in ChatTemplate(find_model(config).folders, {}).source(with_tools=False):
        log.warning(
            "the chat template prints the date, so answers change from day to day; "
            "fix it with --template-date"
        )


def fetch_weights(config: Config) -> None:
    if config.weights == "checkpoint" and not config.ray_address:  # there, each node fetches them
        find_model(config).weights()
        fingerprint(config)  # new weights are hashed now, and not against a process's timeout


def require_key_off_loopback(config: Config) -> None:
    """A generated key is known only in its home folder, so other machines need a chosen one."""
    addresses = (config.host, config.coordinator_url, config.advertise_host)
    exposed = [address for address in addresses if address is not None and not is_private(address)]
    if exposed and not config.api_key:
        raise UsageError(
            f"{exposed[0]!r} is not private to this machine, so it needs a key: "
            "set SPLITBATCH_API_KEY to the same long secret for every service and client"
        )
