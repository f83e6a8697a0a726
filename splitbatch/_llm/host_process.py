"""The user's end of the host: starts it, makes calls, and stops it."""

import json
import os
import socket
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any

from splitbatch._llm.images import data_url, is_pillow_image
from splitbatch._llm.messages import Ask, Done, Part, Progress


class HostProcess:
    """The host ends when this is closed or collected, or when this process ends in any way."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._control, theirs = socket.socketpair()
        self._control.setblocking(True)  # whatever `socket.setdefaulttimeout` says
        with theirs:
            arguments = str(theirs.fileno()), str(os.getpid())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "splitbatch._llm.host", *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # out of the reach of Ctrl-C, and of a notebook's interrupt
            )
        self.close = weakref.finalize(self, _stop, self._control, self._process, os.getpid())

    def call(
        self,
        request: Mapping[str, Any],
        on_progress: Callable[[Progress], None] = lambda _: None,
        on_ask: Callable[[list[int]], bytes] = lambda _: b"",
    ) -> tuple[list[Any], list[str]]:
        """The parts of the result, and warnings. Any thread may call it, also at the same time."""
        if not self.close.alive:
            raise RuntimeError("this LLM is closed")
        encoded, parts = json.dumps(request, default=_plain).encode(), []
        ours, theirs = Pipe()
        with ours:
            try:
                with theirs:
                    socket.send_fds(self._control, [b"c"], [theirs.fileno()])
                ours.send_bytes(encoded)
                while not isinstance(reply := ours.recv(), Done | Exception):
                    match reply:
                        case Ask(columns):
                            ours.send_bytes(on_ask(columns))
                        case Progress():
                            on_progress(reply)
                        case Part(value):
                            parts.append(value)
            except (EOFError, ConnectionError):
                raise RuntimeError(self._ending()) from None
        if isinstance(reply, Done):
            return parts, reply.warnings
        raise reply

    def _ending(self) -> str:
        if not self.close.alive:
            return "this LLM was closed during the call"
        self.close()
        status = self._process.returncode
        return (
            f"the process that runs this LLM's cluster ended with status {status}; make a new LLM"
        )


def _stop(control: socket.socket, process: "subprocess.Popen[bytes]", owner: int) -> None:
    with control:
        if os.getpid() == owner:  # a forked child's end must not stop its parent's cluster
            with suppress(OSError):
                control.shutdown(socket.SHUT_RDWR)  # which holds even if such a child has a copy
            process.wait()


def _plain(value: Any) -> Any:
    """For what JSON lacks: NumPy's and torch's arrays and numbers, models and images."""
    if is_pillow_image(value):
        return data_url(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", exclude_none=True)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"a request cannot hold a {type(value).__name__}: {value!r:.80}")
