"""A plugin that lets a test meter a group's steps, see what it computes, and crash it.

It talks through files in the working folder:

    <role>.gate      while it exists, each step takes one byte from it, or waits for one
    <pid>.waiting    this rank 0 is in the middle of a step, and waits at the gate
    prompts.log      the last token of each prompt that was computed, one to a line
    poison           while it exists, a step with a deadly token kills its process
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

PROMPT_TOKENS = 40
DEADLY_IN_A_PROMPT, DEADLY_IN_AN_ANSWER = 369, 370


def load(model, context):
    def before_a_step(_, arguments):
        tokens, inputs, _ = arguments
        ends = tokens[inputs.positions == PROMPT_TOKENS - 1].tolist()
        answers = tokens[inputs.positions > PROMPT_TOKENS].tolist()
        if (DEADLY_IN_A_PROMPT in ends or DEADLY_IN_AN_ANSWER in answers) and os.path.exists(
            "poison"
        ):
            os.kill(os.getpid(), signal.SIGKILL)
        if ends:
            with open("prompts.log", "a") as log:
                log.writelines(f"{token}\n" for token in ends)
        _pass(Path(f"{context.role}.gate"))

    if context.tp_rank == 0:
        model.register_forward_pre_hook(before_a_step)


def gate(model, context):
    """Only the gate, which suits any model."""
    model.register_forward_pre_hook(lambda *_: _pass(Path(f"{context.role}.gate")))


def nothing(model, context):
    """Another plugin, as far as the handshake can tell."""


def _pass(gate):
    sign = Path(f"{os.getpid()}.waiting")
    with suppress(FileNotFoundError):
        while not (steps := gate.stat().st_size):
            sign.touch()
            time.sleep(0.01)
        os.truncate(gate, steps - 1)
    sign.unlink(missing_ok=True)
