"""The engine of a model that embeds or scores, in the test's own process and stepped by hand."""

import itertools

import msgspec
import numpy as np

from jobs.input.reader import RawRow
from jobs.validation.rows import RowParser
from prefill_workers.pooled import PooledStep, PooledTasks, conclude_pooled, prepare_pooled
from protocol import messages as m
from protocol.config import Config, Placement
from splitbatch._worker.group import Group
from splitbatch._worker.pooling_engines import EncoderEngine, PoolingEngine
from tokenization.grammars import Grammars
from tokenization.pooled_inputs import PooledInputs


class PoolingRig:
    def __init__(self, model, devices=("cpu",), **settings):
        settings = {"kv_cache_tokens": 4096, "coordinator_url": "ipc://unused"} | settings
        config = Config(model=str(model), **settings)
        placement = Placement(group="prefill", role="prefill", devices=devices, threads=1)
        self.group = group = Group(config, placement, print)
        self.spec, tokenizer = group.leader.runner.spec, group.leader.context.tokenizer
        self.inputs, self.reports = PooledInputs(tokenizer, self.spec), []
        if self.spec.encoder:
            self.engine = EncoderEngine(group, self.reports.append)
        else:
            grammars = Grammars(tokenizer, self.spec.vocab_size)
            self.engine = PoolingEngine(group, grammars, self.reports.append)
        self.events, self._attempts = [], itertools.count()

    def submit(self, url, **body):
        """Returns the attempts of the row's inputs."""
        row = RowParser("", 0, 0).parse(1, RawRow(1, {"url": url, "body": body}))
        assert row.payload, row.failure
        commands = [m.Prefill(next(self._attempts), x, [0], 1 << 30) for x in row.payload.requests]
        commands = msgspec.msgpack.decode(msgspec.msgpack.encode(commands), type=list[m.Prefill])
        for item in prepare_pooled(commands, self.inputs, self.engine.max_len):
            if isinstance(item, PooledTasks):
                self.engine.add_pooled(item.tasks)
            else:
                self.events.append(item)
        return [command.attempt for command in commands]

    def drain(self):
        """The last event of each attempt."""
        while self.engine.step():
            pass
        for report in self.reports:
            if isinstance(report, PooledStep):
                self.events += conclude_pooled(report, self.spec.pooling)
        self.reports[:] = [x for x in self.reports if not isinstance(x, PooledStep)]
        assert self.engine.load().pages_in_use == 0
        return {event.attempt: event for event in self.events}

    def run(self, url, **body):
        attempts, events = self.submit(url, **body), self.drain()
        return [events[attempt] for attempt in attempts]

    def embed(self, texts, **body):
        return values(self.run("/v1/embeddings", input=texts, **body))

    def score(self, query, documents, **body):
        return values(self.run("/v1/score", text_1=query, text_2=documents, **body))[:, 0]


def values(events):
    assert all(isinstance(event, m.Finished) for event in events), events
    return np.stack([np.frombuffer(event.choice.pooled.values, np.float32) for event in events])
