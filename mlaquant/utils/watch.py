"""Joining torchrun's ranks for a job, and ending it on all of them when one fails, dies or falls silent."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from mlaquant.utils.distributed import ALONE, TIMEOUT, Ranks, join_launched
from mlaquant.utils.errors import InputError, ResourceError
from mlaquant.utils.signals import Failure, Terminated, exit_now
from mlaquant.utils.torchrun import launched_ranks

JOIN_SECONDS = 600
SILENCE_SECONDS = 120
"""A machine that loses power closes no socket. Its rank counts as dead after this long."""
GRACE_SECONDS = 10
"""For the job to stop by itself. It cannot while it waits inside NCCL, or for a silent rank."""
_HEARTBEAT_SECONDS = 0.2
_LOST = "Another rank has stopped or cannot be reached; it may have run out of memory."
_RESUME = "Finished layers are kept: run the same command again, with any number of ranks."


@contextmanager
def working_together(device: torch.device, wanted: bool) -> Iterator[tuple[Ranks, torch.device]]:
    """Give this process's rank and device. It is alone unless torchrun started several."""
    if not wanted or launched_ranks() == 1:
        yield ALONE, device
        return
    try:
        ranks, device = join_launched(device, timedelta(seconds=JOIN_SECONDS))
        watch, group = _Watchdog(ranks, f"{_LOST} {_RESUME}"), dist.new_group(timeout=TIMEOUT)
    except RuntimeError as error:
        raise ResourceError(f"The {launched_ranks()} ranks did not all meet: {error}") from error
    with watch.running():
        yield replace(ranks, group=group, cause=watch.cause), device
    dist.destroy_process_group(group)


@contextmanager
def watched(ranks: Ranks) -> Iterator[Ranks]:
    """Give ranks that have met already the same care. All of them must enter, and leave."""
    with ranks.alive():
        watch = _Watchdog(ranks, _LOST)
    with watch.running():
        yield replace(ranks, cause=watch.cause)


class _Watchdog:
    """A thread that all-gathers each rank's state in a process group of its own, whatever the job and its backend."""

    def __init__(self, ranks: Ranks, lost: str) -> None:
        self._lost = lost
        self._ranks = replace(ranks, group=dist.new_group(timeout=timedelta(seconds=SILENCE_SECONDS), backend="gloo"))
        self._own_failure: Failure | None = None
        self._failure: Failure | None = None
        self._left, self._over = threading.Event(), threading.Event()

    def cause(self) -> Failure | None:
        self._over.wait(10 * _HEARTBEAT_SECONDS)
        return self._failure

    @contextmanager
    def running(self) -> Iterator[None]:
        thread, before = threading.Thread(target=self._heartbeat, daemon=True), None
        with suppress(ValueError):  # only the main thread has signals
            before = signal.signal(signal.SIGTERM, self._terminated)
        thread.start()
        try:
            yield
        except BaseException as error:
            kind = InputError if isinstance(error, InputError) else ResourceError
            message = f"Rank {self._ranks.rank} failed: {str(error) or type(error).__name__}"
            self._own_failure = error if isinstance(error, Terminated) else kind(message)
            raise
        finally:
            self._left.set()
            thread.join()
            if before is not None:
                is_ending = self._failure and launched_ranks() > 1
                signal.signal(signal.SIGTERM, partial(_put_off, before) if is_ending else before)
            if self._failure and self._ranks.on_gpus:
                threading.Thread(target=_end_with_main_thread, args=[self._failure.exit_code], daemon=True).start()
        if self._failure:
            raise self._failure
        dist.destroy_process_group(self._ranks.group)

    def _terminated(self, *_: object) -> None:
        if not self._left.is_set():
            raise self.cause() or Terminated()

    def _heartbeat(self) -> None:
        try:
            while not self._failure:
                left = self._left.wait(_HEARTBEAT_SECONDS)
                states = self._ranks.all_gather((left, self._own_failure))
                self._failure = next((error for _, error in states if error), None)
                if all(left for left, _ in states):
                    break
        except ResourceError:
            self._failure = ResourceError(self._lost)
        self._over.set()
        if self._failure and not self._left.wait(GRACE_SECONDS):
            exit_now(self._failure)


def _put_off(before: Any, *_: object) -> None:
    """torchrun ends the ranks that are left, which need a moment to say why they stop."""
    signal.signal(signal.SIGTERM, before)
    later = threading.Timer(GRACE_SECONDS, os.kill, [os.getpid(), signal.SIGTERM])
    later.daemon = True
    later.start()


def _end_with_main_thread(code: int) -> None:
    """At exit, NCCL would wait for the exchanges that a dead rank left open."""
    threading.main_thread().join()
    time.sleep(GRACE_SECONDS)
    os._exit(code)
