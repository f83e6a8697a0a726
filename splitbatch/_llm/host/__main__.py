"""Takes calls for as long as the user's process wants them."""

import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue

from splitbatch._cli.signals import on_stop
from splitbatch._cli.terminal import log_to_terminal
from splitbatch._llm.host.call import Call
from splitbatch._llm.host.generation import generate
from splitbatch._llm.host.pooling import pool
from splitbatch._llm.host.session import Session, open_session

_CHECK_SECONDS = 0.2
_STOP_SECONDS = 15.0


def main(control: socket.socket, parent: int) -> None:
    log_to_terminal()
    on_stop(_interrupt_once)
    calls: SimpleQueue[Call] = SimpleQueue()
    threading.Thread(target=_receive, args=(control, parent, calls), daemon=True).start()
    with ExitStack() as stack:
        session = None
        with calls.get() as first:
            session = stack.enter_context(open_session(first.read()))
            first.send(session.describe())
        if session is None:  # the caller has the cause
            return
        failure = _serve(session, calls)
    while True:  # the GPUs are free by now
        with calls.get() as call:
            call.read()
            raise failure


def _interrupt_once() -> None:
    """Slurm signals every process, and the parent's end must not then cut the cleanup short."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _serve(session: Session, calls: SimpleQueue[Call]) -> Exception:
    """Returns why the cluster cannot go on."""
    while not (failure := session.examine()):
        with suppress(Empty):
            call = calls.get(timeout=_CHECK_SECONDS)
            threading.Thread(target=_answer, args=(session, call), daemon=True).start()
    return failure


def _answer(session: Session, call: Call) -> None:
    with call:
        request = call.read()
        match request.pop("call"):
            case "generate":
                generate(session, call, **request)
            case "pool":
                pool(session, call, **request)
            case "apply":
                session.apply(call, **request)
            case "map":
                from splitbatch._llm.host.mapping import map_frame  # pyarrow is slow to import

                map_frame(session, call, **request)


def _receive(control: socket.socket, parent: int, calls: SimpleQueue[Call]) -> None:
    """The socket alone would not show the parent's end, if a child that it forked has a copy."""
    arrivals = select.poll()
    arrivals.register(control, select.POLLIN)
    with suppress(OSError):
        while os.getppid() == parent:
            if arrivals.poll(1000 * _CHECK_SECONDS):
                _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
                if not descriptors:
                    break
                calls.put(Call(Connection(descriptors[0])))
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
    time.sleep(_STOP_SECONDS)
    os._exit(1)  # a download, say, has not let go; the reaper ends the other processes


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # nothing is left to interrupt
