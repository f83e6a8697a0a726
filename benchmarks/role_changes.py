"""Simulated H100 groups under the real core: changing roles against a fixed split.

python -m benchmarks.role_changes [--groups 8] [--rows 40000]

The ideal is eight groups' rows on one colocated group, divided by eight: no group ever waits for
another. The limit has every operation at the hardware's ceiling, whatever the batch size.
"""

import argparse
from heapq import heapreplace

from benchmarks.support.simulated_h100 import IDENTITY, SimulatedH100, limit_seconds
from coordinator.control_socket import turn_period
from coordinator.core import Core
from jobs.work import Work
from protocol.config import Config, Role
from protocol.messages import Event
from protocol.requests import Request, Sampling, Tokens

WORKLOADS = [(2048, 128), (128, 2048)]
IDLE_SECONDS = 0.005  # before a group with nothing to do looks again


def simulate(roles: list[Role], prompt: int, output: int, rows: int) -> tuple[float, int, float]:
    """The job's seconds, the role changes, and the mean size of the prefill pool."""
    core = Core(Config(), IDENTITY.model, epoch=1)
    workers = [SimulatedH100(f"group-{i}", role, prompt, output) for i, role in enumerate(roles)]
    groups = [core.join(worker.hello) for worker in workers]
    job = core.open_job("job")
    requests = [Request(Tokens([]), Sampling(max_tokens=output))]
    step_ends: list[tuple[float, int, list[Event]]] = [(0.0, i, []) for i in range(len(roles))]
    added = ticks = prefill_pool = 0
    now = turned_at = 0.0
    turn_seconds = turn_period(len(roles))
    while len(job.answers) < rows:
        now, index, events = step_ends[0]
        worker, group = workers[index], groups[index]
        # The next step starts before the coordinator can have answered this one's events.
        for command in group.outbox:
            worker.obey(command)
        group.outbox.clear()
        seconds, upcoming = worker.step()
        heapreplace(step_ends, (now + (seconds or IDLE_SECONDS + turn_seconds), index, upcoming))
        core.handle(group, events)
        if now < turned_at + turn_seconds:
            continue
        turned_at = now
        while added < rows and core.room(job)[0]:
            job.add(Work(added, requests, 1, size=4 * prompt))
            added += 1
        if now >= 0.05 * ticks:
            core.tick(now)
            ticks += 1
            prefill_pool += sum(not member.keeps for member in groups)
        job.unanswered = rows - len(job.answers)
        core.dispatch()
    return now, core.roles.changes, prefill_pool / ticks


def main() -> None:
    parser = argparse.ArgumentParser(description=(__doc__ or "").partition("\n")[0])
    parser.add_argument("--rows", type=int, default=40_000)
    parser.add_argument("--groups", type=int, default=8)
    options = parser.parse_args()
    rows, groups, half = options.rows, options.groups, options.groups // 2
    pools: list[Role] = ["prefill", "decode"]
    layouts: dict[str, list[Role]] = {
        f"{groups} flexible": ["flexible"] * groups,
        f"{half} prefill + {half} decode": [role for role in pools for _ in range(half)],
    }
    print("| Workload | Groups | Output tokens/s | Of ideal | Of limit | Changes | Prefill pool |")
    print("|---|---|---|---|---|---|---|")
    for prompt, output in WORKLOADS:
        ideal = simulate(["both"], prompt, output, 8 * rows // groups)[0] / 8
        limit = rows * limit_seconds(prompt, output) / groups
        for name, roles in layouts.items():
            seconds, changes, pool = simulate(roles, prompt, output, rows)
            print(
                f"| {prompt}/{output} | {name} | {rows * output / seconds:,.0f} "
                f"| {ideal / seconds:.1%} | {limit / seconds:.1%} | {changes} | {pool:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
