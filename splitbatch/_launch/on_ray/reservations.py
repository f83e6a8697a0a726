"""Turns the plan of the groups into what each asks of Ray."""

import math
import sys
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from protocol.config import Config, Placement
from protocol.errors import UsageError
from splitbatch._launch.placement import plan

_GRAIN = 10_000  # Ray counts resources in these parts of one


class NodeSize(NamedTuple):
    cpus: int
    gpus: int


def plan_on(config: Config, nodes: list[NodeSize], generates: bool = True) -> list[Placement]:
    """The plan for a cluster that exists. The ranks of one group are on one node."""
    gpus = [min(node.gpus, node.cpus) for node in nodes]  # a rank reserves one of each
    most = max(gpus)
    if config.device == "cuda" and not most:
        raise UsageError(
            "--device cuda cannot be used: no node of the Ray cluster has a GPU and a CPU"
        )
    if config.device == "cpu" or not most:
        # As if for the smallest node, so that any one of them can take over from the others.
        cores = min((node.cpus for node in nodes if node.cpus), default=1)
        return plan(config, ["cpu"], cores, generates)
    tp = max(config.tp, config.prefill_tp, config.decode_tp)
    if sum(gpus) > 1 and tp > most:
        raise UsageError(
            f"a group of {tp} ranks needs {tp} GPUs on one node, "
            f"and the largest node of the Ray cluster has {most}"
        )
    unit = config.tp * math.gcd(config.prefill_tp, config.decode_tp)  # divides every group's size
    usable = sum(count - count % unit for count in gpus) or 1
    placements = plan(config, [f"cuda:{index}" for index in range(usable)], 1, generates)
    wanted = sum(each.tp == tp and each.memory_share == 1 for each in placements)
    if wanted > (room := sum(count // tp for count in gpus)):
        raise UsageError(
            f"these groups need {wanted} sets of {tp} GPUs, each on one node, and the Ray cluster "
            f"has {room}: ask for fewer with --prefill and --decode"
        )
    return placements


def leave_gpus_to_ray(placements: list[Placement]) -> list[Placement]:
    """Groups that share GPUs all get the least share, so that they fit however Ray packs them.

    Ray fills one GPU before it starts on the next. Where that would leave one idle, some groups
    get two shares, and together they fill all.
    """
    if "cpu" in placements[0].devices:
        return placements
    least = min(placement.memory_share for placement in placements)
    if any(each.memory_share < 1 and len(set(each.devices)) > 1 for each in placements):
        ranks = sum(placement.tp for placement in placements)
        raise UsageError(
            f"these groups have {ranks} ranks, which is more than there are GPUs, and Ray cannot "
            "give one group parts of several: ask for fewer or smaller groups"
        )
    sharers = [each for each in placements if each.memory_share < 1]
    per_gpu = round(1 / least)
    spare = per_gpu * len({each.devices[0] for each in sharers}) - sum(each.tp for each in sharers)
    doubled = sharers[:spare] if spare >= per_gpu else []
    shares = dict.fromkeys(sharers, least) | dict.fromkeys(doubled, 2 * least)
    return [
        replace(each, devices=("cuda",) * each.tp, memory_share=shares.get(each, 1))
        for each in placements
    ]


def resources(placement: Placement) -> dict[str, float]:
    cpus = {"CPU": float(placement.tp * (placement.threads or 1))}
    if "cpu" in placement.devices:
        return cpus
    gpus = math.floor(round(placement.tp * placement.memory_share * _GRAIN, 3)) / _GRAIN
    return cpus | {"GPU": gpus}


def private_node_command(folder: Path, placements: list[Placement]) -> list[str]:
    """For a Ray that offers just what the groups ask for."""
    asked = list(map(resources, placements))
    cpus, gpus = (math.ceil(sum(each.get(kind, 0) for each in asked)) for kind in ("CPU", "GPU"))
    module = "splitbatch._launch.on_ray.node"
    return [sys.executable, "-P", "-m", module, str(folder), f"--cpus={cpus}", f"--gpus={gpus}"]
