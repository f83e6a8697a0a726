"""Which groups are in the cluster, and which have gone silent."""

from collections.abc import Iterator

from coordinator.group import Group
from protocol.config import Config
from protocol.messages import Hello, Identity

DEAD_SHOWN_SECONDS = 600.0


class Cluster:
    def __init__(self, config: Config, model: str) -> None:
        self._config = config
        self._model, self.pinned = model, config.pinned
        self._identity: Identity | None = None
        self._ticked_at: float | None = None
        self.now = 0.0  # seconds for which the coordinator has been listening
        self.groups: dict[str, Group] = {}
        self.dead: dict[str, Group] = {}  # until it is back, or DEAD_SHOWN_SECONDS have passed
        self.max_len = 0

    def refusal(self, hello: Hello) -> str | None:
        theirs = hello.identity
        ours = self._identity or Identity(
            model=self._model,
            dtype=theirs.dtype,
            block_layout=theirs.block_layout,
            plugins=theirs.plugins,
        )
        if mismatch := ours.mismatch(theirs):
            if theirs.model != ours.model and self.pinned:
                mismatch += f". For the cluster's, pass --pinned {','.join(self.pinned)}"
            return f"group {hello.group} does not match the cluster: {mismatch}"
        if hello.generates and hello.source is None and hello.role in ("prefill", "flexible"):
            return f"group {hello.group} has the role {hello.role} but serves no KV"
        return None

    def add(self, hello: Hello) -> Group:
        self._identity = hello.identity
        self.dead.pop(hello.group, None)
        group = self.groups[hello.group] = Group(hello, self.now)
        self._measure()
        return group

    def remove(self, group: Group, dead: bool) -> None:
        del self.groups[group.id]
        if dead:
            self.dead[group.id] = group
        self._measure()

    def forget_identity(self) -> None:
        """Lets the next group set it. Only for a cluster with no groups and no jobs."""
        self._identity = None

    def _measure(self) -> None:
        # The dead count too, so that the cap on an answer does not depend on a restart.
        groups = [*self.groups.values(), *self.dead.values()]
        self.max_len = min((group.hello.max_len for group in groups), default=0)

    def advance(self, clock: float) -> None:
        """A long gap between two calls is our own stall, and is not held against the groups."""
        if self._ticked_at is not None:
            limit = min(self._config.heartbeat_timeout, self._config.step_timeout) / 4
            self.now += min(clock - self._ticked_at, limit)
        self._ticked_at = clock
        for group in list(self.dead.values()):
            if self.now - group.heard_at > DEAD_SHOWN_SECONDS + self._config.heartbeat_timeout:
                del self.dead[group.id]
                self._measure()

    def overdue(self) -> Iterator[tuple[Group, str]]:
        config = self._config
        for group in list(self.groups.values()):
            if self.now - group.heard_at > config.heartbeat_timeout:
                yield group, f"no heartbeat for {config.heartbeat_timeout:g} s"
            elif group.load.busy and self.now - group.stepped_at > config.step_timeout:
                yield group, f"busy, but no step finished for {config.step_timeout:g} s"
