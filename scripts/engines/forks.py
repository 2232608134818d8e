"""Starting a server again and again, each time in a fork of one process, since importing an engine takes longest."""

import gc
import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

import httpx
import psutil
from engines.server import HOST, Stopped, first_error, free_port, wait_for


def answer(main: Callable[[], object]) -> None:
    """The engine's side. Each line of input names a command, and gets the id of the fork that runs `main` on it."""
    gc.freeze()  # or each fork's collector would copy every page
    for line in sys.stdin:
        words, log = json.loads(line)
        if child := os.fork():
            print(f"pid {child}", flush=True)
            os.waitpid(child, 0)
            continue
        os.setsid()
        with Path(log).open("w") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
        variables = list(takewhile(lambda word: "=" in word, words))
        os.environ |= dict(word.split("=", 1) for word in variables)
        sys.argv = words[len(variables) :]
        sys.exit(main())


@contextmanager
def forks(folder: Path, module: str, environment: dict[str, str], log: Path) -> Iterator[subprocess.Popen]:
    """Run a module that calls `answer`, in an engine's virtual environment."""
    command, pipes = [folder / "bin/python", "-m", module], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        log.open("w") as file,
        subprocess.Popen(command, env=os.environ | environment, stderr=file, text=True, **pipes) as parent,
    ):
        yield parent


@contextmanager
def forked_server(parent: subprocess.Popen, words: list[str], log: Path) -> Iterator[httpx.Client]:
    """A client for the server that a command starts. Raises Stopped if that gives up."""
    port = free_port()
    print(json.dumps([[*words, "--host", HOST, "--port", str(port)], str(log)]), file=parent.stdin, flush=True)
    if not (line := next((line for line in parent.stdout if line.startswith("pid ")), None)):
        raise RuntimeError(f"The engine does not import. See the logs in {log.parent}, which --work keeps.")
    server = psutil.Process(int(line.split()[1]))
    try:
        with httpx.Client(base_url=wait_for(port, server.is_running, log), timeout=600, trust_env=False) as client:
            yield client
    except httpx.HTTPError as error:
        raise Stopped(first_error(log)) from error
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
