"""Models with recurrent state, when workers die and jobs are cancelled on the way."""

import os
import signal
import time

import pytest

from protocol.requests import Generation, Score
from tests import oracle
from tests.chaos.rig import Rig
from tests.chaos.rows import row
from tests.chaos.test_workers import CHECKPOINT_SECONDS
from tests.cluster import flags
from tests.tiny_models import HYBRID, save_model

TOKENS = 50


def kill(rig, group):
    os.kill((pids := rig.pids(group))[-1], signal.SIGKILL)
    rig.wait_for_restart(group, pids)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "sizes"), [("qwen3_5", (1, 2)), ("qwen3_5_moe", (3, 1)), ("qwen3_next", (2, 3))]
)
def test_answers_match_transformers_after_a_cancel_and_kills_in_both_pools(tmp_path, family, sizes):
    model = save_model(tmp_path / "model", **HYBRID[family])
    pools = flags(prefill=1, decode=1, prefill_tp=sizes[0], decode_tp=sizes[1], prefill_chunk=37)
    settings = {"n": 2, "logprobs": 0, "return_token_ids": True}
    rows = [row(f"row {n}", 3 + n, TOKENS, **settings) for n in range(6)]
    for each in rows:
        each["body"]["prompt"] = [*range(9, 54), *each["body"]["prompt"]]
    (tmp_path / "cluster").mkdir()
    options = "--model", model, *pools, *flags(kv_cache_tokens=768, kv_block_size=16)
    with Rig.up(tmp_path / "cluster", None, *options) as rig:
        rig.gates.close("decode")
        cancelled = rig.client.submit(rows)
        rig.until(lambda: rig.states(cancelled)["decoding"], "rows to decode", decode=1)
        rig.client.cancel(cancelled)
        rig.until(lambda: rig.client.status(cancelled)["status"] == "cancelled", "the cancel")
        rig.gates.open_all()
        rig.wait_for_empty_pools()

        rig.gates.close("decode")
        job = rig.client.submit(rows)
        for steps in (20, 3):  # the second turn saves a checkpoint
            rig.gates.allow("decode", steps)
            rig.until(lambda: not rig.gates.steps_left("decode"), "decode steps")
            time.sleep(CHECKPOINT_SECONDS)
        assert not rig.done(job)
        rig.gates.close("prefill")
        kill(rig, "decode-0")
        rig.gates.allow("prefill", 2)  # so it dies with a resumed row in the middle of its chunks
        rig.until(lambda: not rig.gates.steps_left("prefill"), "prefill steps")
        kill(rig, "prefill-0")
        rig.gates.open_all()
        rig.until(lambda: rig.client.status(job)["status"] == "completed", "the job's end")
        output = list(rig.client.results(job))
        rig.wait_for_empty_pools()
    for given, result in zip(rows, output, strict=True):
        choices = result["response"]["body"]["choices"]
        assert [len(choice["token_ids"]) for choice in choices] == [TOKENS] * 2
        for choice in choices:
            scores = [Score(x, []) for x in choice["logprobs"]["token_logprobs"]]
            answer = Generation(choice["token_ids"], scores)
            assert max(oracle.logprob_errors(model, given["body"]["prompt"], answer)) < 1e-3
