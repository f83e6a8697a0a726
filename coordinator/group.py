"""One worker group, as the coordinator sees it."""

from typing import Literal

from coordinator.tasks import Task
from protocol.messages import Command, Dismiss, Hello, Load, Reset

Pool = Literal["prefill", "decode", "both"]


class Group:
    """Lives for one connection: a worker that joins again is a new Group under the same id."""

    def __init__(self, hello: Hello, now: float) -> None:
        self.hello = hello
        self.id = hello.group
        self.flexible = hello.role == "flexible"
        self.pool: Pool = "decode" if hello.role == "flexible" else hello.role
        self.draining = False
        self.load = Load()
        self._room = max(2 * hello.pages, 1)
        self.heard_at = now
        self.stepped_at = now  # or was last seen idle

        self.tasks: dict[int, Task] = {}  # by attempt
        self.choices = 0  # in those tasks
        self.prefilling = 0  # against load.prefill_window
        self.pulling = 0  # against load.decode_window

        self.outbox: list[Command] = []
        self.farewell: Reset | Dismiss | None = None  # set when it is out of the cluster

    @property
    def keeps(self) -> bool:
        """Whether the prompts that it is given end there, decoded if they need to be."""
        return self.pool != "prefill" or not self.hello.generates

    @property
    def prefills(self) -> bool:
        return self.pool != "decode" or self.flexible

    def pressure(self) -> float:
        """Work per block of free KV, were it given one more task. The lowest gets the task."""
        return (self.choices + 1) / self._room

    def report(self, load: Load, now: float) -> None:
        if not (load.busy and self.load.busy) or load.steps != self.load.steps:
            self.stepped_at = now
        self.load = load
        # Free pages plus all pages: full groups stay comparable, and a stale Load matters little.
        self._room = max(2 * self.hello.pages - load.pages_in_use, 1)

    def attach(self, task: Task) -> None:
        if task.attempt not in self.tasks:
            self.tasks[task.attempt] = task
            self.choices += len(task.waiting)

    def detach(self, task: Task) -> None:
        if self.tasks.pop(task.attempt, None):
            self.choices -= len(task.waiting)
