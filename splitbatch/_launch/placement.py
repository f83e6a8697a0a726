"""Decides which groups to start, and on which devices."""

import itertools
from collections import Counter

from protocol.config import Config, Placement, Role
from protocol.errors import UsageError


def _has_fixed_pools(config: Config) -> bool:
    """Whether the options ask for a prefill pool and a decode pool; they must not contradict."""
    sized = bool(config.prefill or config.decode or config.prefill_tp > 1 or config.decode_tp > 1)
    if sized and config.colocate:
        raise UsageError(
            "--colocate runs both stages in each group, so it cannot go with "
            "--prefill, --decode, --prefill-tp or --decode-tp"
        )
    if sized and config.tp > 1:
        raise UsageError(
            "--tp is for groups that host both stages; "
            "separate pools take --prefill-tp and --decode-tp"
        )
    return sized


def plan(config: Config, devices: list[str], cores: int, generates: bool = True) -> list[Placement]:
    if config.kv_transport == "cuda-ipc" and devices == ["cpu"]:
        raise UsageError("--kv-transport cuda-ipc needs a GPU")
    groups = (_groups if generates else _prefill_groups)(config, len(devices))
    return deal(groups, devices, cores)


def deal(groups: list[tuple[Role, int]], devices: list[str], cores: int) -> list[Placement]:
    """Deals the ranks out to the devices in turn. Ranks that share a device split it evenly."""
    turns = itertools.cycle(devices)
    dealt = [tuple(itertools.islice(turns, tp)) for _, tp in groups]
    ranks = Counter(device for own in dealt for device in own)
    numbers = {role: itertools.count() for role, _ in groups}
    return [
        Placement(
            group=f"{role if role in ('prefill', 'decode') else 'worker'}-{next(numbers[role])}",
            role=role,
            devices=own,
            memory_share=1 / max(ranks[device] for device in own),
            threads=max(1, cores // ranks["cpu"]) if "cpu" in own else None,
        )
        for (role, _), own in zip(groups, dealt, strict=True)
    ]


def worker_arguments(placement: Placement) -> list[str]:
    """All but --devices, which under Ray only the group's node knows."""
    arguments = ["worker", "--role", placement.role, "--group", placement.group]
    arguments += ["--memory-share", str(placement.memory_share)]
    return arguments + (["--threads", str(placement.threads)] if placement.threads else [])


def _prefill_groups(config: Config, devices: int) -> list[tuple[Role, int]]:
    """For a model that only embeds or scores, which leaves a decode pool nothing to do."""
    tp = config.prefill_tp if _has_fixed_pools(config) else config.tp
    return [("prefill", tp)] * (config.prefill or max(1, devices // tp))


def _groups(config: Config, devices: int) -> list[tuple[Role, int]]:
    if not _has_fixed_pools(config):
        count = max(1, devices // config.tp)
        role: Role = "both" if config.colocate or count == 1 else "flexible"
        return [(role, config.tp)] * count
    # A pool without a size gets the devices that the other leaves.
    left = devices - (config.decode or 0) * config.decode_tp if config.decode else devices // 2
    prefill = config.prefill or max(1, left // config.prefill_tp)
    decode = config.decode or max(1, (devices - prefill * config.prefill_tp) // config.decode_tp)
    prefill_group: tuple[Role, int] = ("prefill", config.prefill_tp)
    decode_group: tuple[Role, int] = ("decode", config.decode_tp)
    return [prefill_group] * prefill + [decode_group] * decode
