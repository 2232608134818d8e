"""Starting a server on this machine, waiting for it, and stopping all of its processes."""

import os
import re
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

HOST = "127.0.0.1"
START_SECONDS = 900


class Stopped(Exception):
    """The engine gave up on a checkpoint. The message is its own."""


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def serving(command: list, environment: dict[str, str], port: int, log: Path) -> Iterator[str]:
    """Run a command that serves on `port`, and give its address once /health answers."""
    with log.open("w") as file:
        process = subprocess.Popen(
            command, env=os.environ | environment, stdout=file, stderr=file, start_new_session=True
        )
    try:
        yield wait_for(port, lambda: process.poll() is None, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(port: int, is_alive: Callable[[], bool], log: Path) -> str:
    url, deadline = f"http://{HOST}:{port}", time.monotonic() + START_SECONDS
    with httpx.Client(trust_env=False, verify=False) as client:
        while is_alive():
            with suppress(httpx.TransportError):
                if client.get(f"{url}/health").is_success:
                    return url
            if time.monotonic() > deadline:
                raise TimeoutError(f"No answer at {url} after {START_SECONDS} s. See {log}.")
            time.sleep(0.25)
    raise Stopped(first_error(log))


def first_error(log: Path) -> str:
    lines = [x for x in log.read_text(errors="replace").splitlines() if "WARNING" not in x] or ["no output"]
    errors = (found[0] for line in lines if (found := re.search(r"\b\w*(Error|Exception)(: .*|$)", line)))
    return next(errors, lines[-1])[:200]
