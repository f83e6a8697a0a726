"""Tasks that ask for a vector or a score: from their commands to their answers.

Both ends run off the step loop, for many tasks at a time.
"""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

import msgspec
import numpy as np
from numpy.typing import NDArray

from model_specs.pooling import PoolingSpec
from protocol.errors import NON_FINITE_LOGITS, Failure
from protocol.messages import Event, Failed, Finished, Prefill, Truncated
from protocol.requests import Chat, Choice, Pooled, TokenIds
from tokenization.pooled_inputs import Encoded, PooledInputs

Values = NDArray[np.float32]
_NON_FINITE = Failure(
    NON_FINITE_LOGITS,
    "the model's output holds NaN or infinity: either its weights do, or its activations "
    "overflow, as they can with --dtype float16",
)


class PooledTask(msgspec.Struct, gc=False):
    command: Prefill
    input: Encoded
    cached_tokens: int = 0


class PooledTasks(msgspec.Struct):
    """Ready for the step loop."""

    tasks: list[PooledTask]


class PooledStep(msgspec.Struct):
    """The tasks that one step has ended."""

    tasks: list[PooledTask]
    values: Values  # a row for each, before the model's activation


def prepare_pooled(
    commands: Sequence[Prefill], inputs: PooledInputs, max_len: int
) -> list[PooledTasks | Failed]:
    tasks, failed = [], []
    for allowed, run in groupby(commands, attrgetter("max_len")):
        alike = list(run)
        found = inputs.encode([command.request for command in alike], min(max_len, allowed))
        for command, encoded in zip(alike, found, strict=True):
            if type(encoded) is Encoded:
                tasks.append(PooledTask(command, encoded))
            elif isinstance(encoded, Failure):
                failed.append(Failed(command.attempt, encoded))
    return [*failed, PooledTasks(tasks)]


def conclude_pooled(step: PooledStep, spec: PoolingSpec) -> list[Event]:
    events: list[Event] = []
    finite = np.isfinite(step.values).min(1).tolist()
    finished: dict[tuple[int | None, bool | None], Values] = {}  # most steps need only one
    for row, task in enumerate(step.tasks):
        attempt, request, ids = task.command.attempt, task.command.request, task.input.ids
        wanted = request.sampling.pooling
        assert wanted
        if not finite[row]:
            events.append(Failed(attempt, _NON_FINITE))
            continue
        if (way := (wanted.dimensions, wanted.activation)) not in finished:
            finished[way] = _finish(step.values, spec, *way)
        document = ""
        if wanted.return_documents and isinstance(request.prompt, Chat):
            document = request.prompt.messages[-1]["content"]
        choice = Choice(
            index=0,
            text=document,
            finish_reason="stop",
            completion_tokens=0,
            ids=TokenIds(ids, [], []) if request.sampling.return_token_ids else None,
            pooled=Pooled(
                finished[way][row].tobytes(), wanted.form, wanted.top_n, wanted.return_documents
            ),
        )
        if task.input.truncated:
            events.append(Truncated(attempt))
        events.append(Finished(attempt, choice, len(ids), task.cached_tokens))
    return events


def _finish(
    values: Values, spec: PoolingSpec, dimensions: int | None, activation: bool | None
) -> Values:
    """A vector is cut before it is scaled, so that it has unit length at any size."""
    kept: Values = values[:, : dimensions or spec.dimensions]
    if not (spec.activation if activation is None else activation):
        return kept
    with np.errstate(all="ignore"):  # rows that are not finite fail by themselves
        if spec.task == "score":
            kept = 1 / (1 + np.exp(-kept))
        else:
            lengths: Values = np.linalg.norm(kept, axis=1, keepdims=True).clip(min=1e-12)
            kept = kept / lengths
    return kept
