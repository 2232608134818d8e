"""Ending a job: on SIGTERM by unwinding, as on Ctrl-C, and at once where it cannot unwind."""

import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mlaquant.utils.errors import MlaquantError

GRACE_SECONDS = 20
"""Slurm, Kubernetes and torchrun send SIGKILL after 30."""


class Terminated(BaseException):
    """Not an Exception, so that no retry and no fallback takes it for a failure of its own."""

    exit_code = 128 + signal.SIGTERM

    def __str__(self) -> str:
        return "Stopped by SIGTERM. The same command again goes on from where it stopped."


Failure = MlaquantError | Terminated
_reporters: list[Callable[[Failure], object]] = [lambda error: print(f"Error: {error}", file=sys.stderr, flush=True)]


def exit_now(error: Failure) -> None:
    """Report as the command would, and end the process from any thread. Every output bears a kill at any moment."""
    try:
        _reporters[-1](error)
    finally:
        os._exit(error.exit_code)


@contextmanager
def stopping_on_sigterm(report: Callable[[Failure], object]) -> Iterator[None]:
    """Raise Terminated at the first SIGTERM. If the block has not ended after the grace, report that and exit.

    A worker may be inside a long upload, or the main thread inside a call that no signal interrupts.
    """
    if threading.current_thread() is not threading.main_thread():  # only that one has signals
        yield
        return

    left, stopped = threading.Event(), False

    def give_up() -> None:
        time.sleep(GRACE_SECONDS)
        if not left.is_set():
            exit_now(Terminated())
        os._exit(Terminated.exit_code)

    def stop(*_: object) -> None:
        nonlocal stopped
        if not stopped:
            stopped = True
            raise Terminated

    before = signal.signal(signal.SIGTERM, stop)
    _reporters.append(report)
    try:
        with _in_a_thread_at_sigterm(give_up):
            yield
    except Exception as error:
        if stopped:  # a library turned it into an error of its own
            raise Terminated from error
        raise
    finally:
        left.set()
        _reporters.pop()
        if signal.getsignal(signal.SIGTERM) is stop and not stopped:
            signal.signal(signal.SIGTERM, before)


@contextmanager
def _in_a_thread_at_sigterm(action: Callable[[], None]) -> Iterator[None]:
    """Python calls a handler only when the main thread next runs, but writes to the wakeup socket as the signal comes.

    Even a sleep or a lock misses a signal that comes while the main thread is handing the GIL to another.
    """

    def listen() -> None:
        with reader:
            while numbers := reader.recv(64):
                if signal.SIGTERM in numbers:
                    action()

    reader, writer = socket.socketpair()
    with writer:
        writer.setblocking(False)
        threading.Thread(target=listen, daemon=True).start()
        before = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        try:
            yield
        finally:
            signal.set_wakeup_fd(before)
