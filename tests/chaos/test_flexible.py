"""Groups that change pool as the work changes."""

import os
import signal

import pytest

from tests.chaos.rows import MIXED

OPTIONS = ["--kv-cache-tokens", 2048, "--max-sequences", 8]


@pytest.mark.slow
def test_flexible_groups_change_role_within_a_job(rig):
    # One device gets one colocated group, so flexible ones must take its place.
    os.kill(rig.pids("worker-0")[0], signal.SIGTERM)
    rig.process.wait_to_say("worker-0 has drained and left")
    guests = [rig.start_worker(name, "flexible") for name in ("a", "b")]

    def roles():
        return {worker["role"]: worker["id"] for worker in rig.client.workers()}

    rig.until(lambda: roles().keys() == {"prefill", "decode"}, "a group in each pool")
    mover = roles()["prefill"]
    job = rig.client.submit(MIXED)
    rig.until(lambda: rig.worker(mover)["role"] != "prefill", "a change of role")
    rig.finish(job, MIXED)

    assert rig.client.status(job)["progress"]["kv_bytes"] > 0
    first_tokens = sum(each["body"].get("n", 1) for each in MIXED)
    assert rig.worker(mover)["generated_tokens"] > first_tokens  # so it has decoded
    for guest in guests:
        guest.signal(signal.SIGTERM)
        guest.wait(0)
