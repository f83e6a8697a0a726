"""Real engines in the test's own process, stepped by hand, with the test as their coordinator."""

import itertools
import queue
import random
import time
from collections import Counter
from typing import ClassVar

import msgspec

from decode_workers.handoffs import prepare_decode
from prefill_workers.prompts import prepare_prefill
from protocol import messages as m
from protocol.config import Config, Placement
from protocol.requests import Generation, Request, Sampling, Tokens
from splitbatch._worker.engine import Assignment, Engine
from splitbatch._worker.group import Group
from tokenization.grammars import Grammars
from tokenization.sequences import ChoiceState


def request(ids, **settings):
    defaults = {"max_tokens": 12, "temperature": 0, "ignore_eos": True}
    return Request(Tokens(ids), Sampling(**defaults | settings))


def random_ids(length, seed=0, vocabulary=360):
    return random.Random(f"{length} {seed}").choices(range(3, vocabulary), k=length)


class Node:
    unclosed: ClassVar[list] = []

    def __init__(self, config, role, device="cpu", group=None):
        self.pulled, self.reports = queue.SimpleQueue(), []
        placement = Placement(group=group or role, role=role, devices=(device,), threads=1)
        self.group = Group(config, placement, self.pulled.put)
        self.unclosed.append(self.group.leader)
        self.runner = self.group.leader.runner
        self.tokenizer = self.group.leader.context.tokenizer
        self.grammars = Grammars(self.tokenizer, self.runner.spec.vocab_size)
        self.engine = Engine(self.group, self.grammars, self.reports.append)

    @classmethod
    def close_all(cls):
        """A real rank ends with its process. Here its threads would keep their sockets open."""
        while cls.unclosed:
            rank = cls.unclosed.pop()
            for name in ("_puller", "_server"):
                if end := getattr(rank, name, None):
                    end.close()

    @classmethod
    def flexible(cls, model, group, **settings):
        config = Config(
            model=str(model), coordinator_url="ipc://unused", kv_block_size=16, **settings
        )
        return cls(config, "flexible", group=group)

    def add(self, command):
        command = msgspec.msgpack.decode(msgspec.msgpack.encode(command), type=m.Command)
        if isinstance(command, m.Decode):
            seq_group = prepare_decode(command, self.tokenizer, self.grammars)
        else:
            seq_group = prepare_prefill(
                command,
                self.tokenizer,
                self.grammars,
                self.runner.spec.vocab_size,
                self.engine.max_len,
            )
        self.engine.add(Assignment(command, seq_group))

    def step(self):
        while not self.pulled.empty():
            self.engine.pulled(self.pulled.get())
        self.engine.loop.step()
        reports, self.reports[:] = self.reports[:], []
        return reports

    @property
    def blocks_in_use(self):
        return self.engine.load().pages_in_use


class Rig:
    """`mode` is "colocated", "split", or "flexible": one group that decodes what it holds."""

    def __init__(self, model, mode="colocated", device="cpu", **settings):
        config = Config(model=str(model), coordinator_url="ipc://unused", **settings)
        roles = {"colocated": ["both"], "split": ["prefill", "decode"], "flexible": ["flexible"]}
        self.nodes = [Node(config, role, device) for role in roles[mode]]
        self.prefill, self.decode, self._keep = self.nodes[0], self.nodes[-1], mode == "colocated"
        self._attempts = itertools.count()
        self.tasks = {}  # attempt: (number, request, {unfinished choice: tokens saved})
        self.choices = {}  # (number, choice): its final state
        self.counts = Counter()
        self.backlog = 0
        self.urgent = set()  # attempts
        self.files = None  # of the requests' images, by digest

    def submit(self, number, request, choices=(0,), resume=None, urgent=False):
        attempt = next(self._attempts)
        self.tasks[attempt] = number, request, dict.fromkeys(choices, resume)
        if urgent:
            self.urgent.add(attempt)
        extras = {"resume": resume, "backlog": self.backlog, "urgent": urgent, "images": self.files}
        command = m.Prefill(attempt, request, list(choices), 1 << 30, self._keep, **extras)
        self.prefill.add(command)
        return attempt

    def run(self, requests, n=1):
        """The generations, as [request][choice]."""
        self.choices.clear()
        for number, each in enumerate(requests):
            self.submit(number, each, range(n))
        self.step_until(lambda: not self.tasks)
        self.step_until(lambda: not any(node.blocks_in_use for node in self.nodes))
        return [[self.choices[i, c].generation for c in range(n)] for i in range(len(requests))]

    def step_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline, f"stuck, with {len(self.tasks)} tasks left"
            self.step()

    def step(self):
        for node in self.nodes:
            for report in node.step():
                self.counts[type(report).__name__] += 1
                self._hear(report)

    def abort(self, attempt):
        del self.tasks[attempt]
        for node in self.nodes:
            node.engine.abort(lambda each: each == attempt)

    def _hear(self, report):
        attempt = report.seq_group.attempt if isinstance(report, ChoiceState) else report.attempt
        if attempt not in self.tasks:
            return
        number, request, choices = self.tasks[attempt]
        match report:
            case ChoiceState():
                assert (number, report.index) not in self.choices
                self.choices[number, report.index] = report
                del choices[report.index]
            case m.Held(_, handoff):
                source, urgent = self.prefill.group.source, attempt in self.urgent
                self.decode.add(m.Decode(attempt, request, handoff, source, urgent))
            case m.Decoding(_, kv_bytes):
                self.counts["kv_bytes"] += kv_bytes
                self.prefill.engine.release(attempt)
            case m.Checkpoint(_, choice, start, tail):
                saved = choices[choice] or Generation()
                assert start <= len(saved.tokens)
                choices[choice] = Generation(
                    saved.tokens[:start] + tail.tokens, saved.scores[:start] + tail.scores
                )
            case m.Preempted(_, dropped):
                for choice in dropped:
                    self.submit(number, request, [choice], choices.pop(choice))
            case _:
                raise AssertionError(report)
        if not choices:
            self.abort(attempt) if isinstance(report, m.Preempted) else self.tasks.pop(attempt)
