"""A worker that speaks the whole protocol, at random moments, and computes a made-up model."""

from dataclasses import dataclass, field

from protocol import messages as m
from protocol.errors import NON_FINITE_LOGITS, Failure
from protocol.requests import Choice, Generation, Request, Sampling, Tokens

IDENTITY = m.Identity(model="model", dtype="float32", block_layout="layout")
ORDINARY, INVALID, CRASHES_PREFILL, CRASHES_DECODE, NAN = range(5)


def request(seed, length=6, kind=ORDINARY):
    return Request(Tokens([kind]), Sampling(seed=seed, max_tokens=length))


def hello(group, role, **changes):
    source = m.KvSource(group, (f"ipc://{group}",))
    sizes = {"pids": (1,), "pages": 100, "max_len": 1000}
    return m.Hello(
        group=group, role=role, source=source, **{"identity": IDENTITY} | sizes | changes
    )


def answer_tokens(request, choice):
    """Each token depends on all before it, so a wrong resume shows."""
    seed = request.sampling.seed
    tokens = []
    for _ in range(1 + (seed + 3 * choice) % request.sampling.max_tokens):
        tokens.append(_next_token(seed, choice, tokens))
    return tokens


def _next_token(seed, choice, tokens):
    return hash((seed, choice, *tokens)) % 1000


class Crash(Exception):
    pass


@dataclass
class Running:
    request: Request
    tokens: dict  # by choice
    reported: dict = field(default_factory=dict)  # how many of them the coordinator has


class FakeWorker:
    """Room is counted in tasks. `peers` are the live workers by group id, for pulls."""

    def __init__(self, group, role, random, peers, pid):
        self.hello = hello(group, role, pids=(pid,))
        self.random = random
        self.peers = peers
        self.room = random.randint(1, 5)
        self.window = random.randint(1, 4)
        self.steps = 0
        self.drop_everything()

    def drop_everything(self):
        self.prefills, self.pulls, self.held, self.running = {}, {}, {}, {}
        self.late = []  # Finished events whose text is still being built
        self.events = []

    @property
    def empty(self):
        return not (self.prefills or self.pulls or self.held or self.running)

    def load(self, busy):
        return m.Load(
            steps=self.steps,
            busy=busy or bool(self.running),
            pages_in_use=len(self.held) + len(self.running),
            prefill_window=self.window,
            decode_window=self.window,
        )

    def obey(self, command):
        if isinstance(command, m.Prefill):
            assert self.hello.role != "decode"
            assert self.hello.role != ("prefill" if command.keep else "both")
            self._enqueue(self.prefills, command)
        elif isinstance(command, m.Decode):
            assert self.hello.role != "prefill"
            self._enqueue(self.pulls, command)
        elif isinstance(command, m.Release):
            self.held.pop(command.attempt, None)
        elif isinstance(command, m.Abort):
            for tasks in (self.prefills, self.pulls, self.held, self.running):
                tasks.pop(command.attempt, None)

    def _enqueue(self, queue, command):
        assert command.attempt not in queue and command.attempt not in self.running
        ordinary = sum(not other.urgent for other in queue.values())
        assert command.urgent or ordinary < self.window, "the window was overrun"
        queue[command.attempt] = command

    def step(self, preemption):
        self.steps += 1
        self.events += self.late
        self.late = []
        for attempt in list(self.running):
            self._decode(attempt, self.random.random() < preemption)
        if self.pulls:
            self._pull(next(iter(self.pulls.values())))
        if self.prefills and self._has_room():
            self._prefill(self.prefills.pop(next(iter(self.prefills))))
        if self.held and self.random.random() < preemption:
            self._evict()

    def _has_room(self):
        return len(self.held) + len(self.running) < self.room

    def _evict(self):
        attempt, handoff = self.held.popitem()
        self.events.append(m.Preempted(attempt, list(handoff.choices)))

    def _prefill(self, command):
        attempt, kind = command.attempt, command.request.prompt.ids[0]
        if kind == CRASHES_PREFILL:
            raise Crash
        if kind in (INVALID, NAN):
            code = NON_FINITE_LOGITS if kind == NAN else "invalid"
            self.events.append(m.Failed(attempt, Failure(code, code)))
            return
        assert command.resume is None or len(command.choices) == 1
        known = command.resume.tokens if command.resume else []
        task = Running(command.request, {choice: list(known) for choice in command.choices})
        task.reported = dict.fromkeys(command.choices, len(known))
        self._generate(attempt, task)
        if task.tokens and command.keep:
            self.running[attempt] = task
            self.events.append(m.Decoding(attempt))
        elif task.tokens:
            choices = {choice: Generation(tokens) for choice, tokens in task.tokens.items()}
            self.held[attempt] = handoff = m.Handoff(
                ticket=b"", prompt_ids=[kind], choices=choices, max_tokens=9, cached_tokens=0
            )
            self.events.append(m.Held(attempt, handoff.seal()))

    def _pull(self, command):
        attempt, source = command.attempt, self.peers.get(command.source.group)
        if source is not self and not self._has_room():
            if self.held and not self.running:
                self._evict()
            return
        del self.pulls[attempt]
        if source is None or attempt not in source.held:
            self.events.append(m.PullFailed(attempt, "not held"))
            return
        tokens = {choice: list(g.tokens) for choice, g in command.handoff.choices.items()}
        reported = {choice: len(known) for choice, known in tokens.items()}
        self.running[attempt] = Running(command.request, tokens, reported)
        self.events.append(m.Decoding(attempt, kv_bytes=1))

    def _decode(self, attempt, preempt):
        task = self.running[attempt]
        if task.request.prompt.ids[0] == CRASHES_DECODE:
            raise Crash
        self._generate(attempt, task)
        for choice, tokens in list(task.tokens.items()):
            if self.random.random() < 0.5:
                start, task.reported[choice] = task.reported[choice], len(tokens)
                self.events.append(m.Checkpoint(attempt, choice, start, Generation(tokens[start:])))
            if preempt and self.random.random() < 0.7:
                del task.tokens[choice]
                self.events.append(m.Preempted(attempt, [choice]))
        if not task.tokens:
            del self.running[attempt]

    def _generate(self, attempt, task):
        sampling = task.request.sampling
        for choice, tokens in list(task.tokens.items()):
            tokens.append(_next_token(sampling.seed, choice, tokens))
            if len(tokens) > (sampling.seed + 3 * choice) % sampling.max_tokens:
                del task.tokens[choice]
                answer = Choice(
                    index=choice,
                    text=str(tokens),
                    finish_reason="stop",
                    completion_tokens=len(tokens),
                )
                self.late.append(m.Finished(attempt, answer, 1, 0))
