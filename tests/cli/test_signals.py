"""A command ends, and says why, wherever its main thread is stuck."""

import json
import os
import signal
import subprocess
import sys
import threading

import pytest

from tests.helpers.processes import PIPES

STUCK = """
import os, signal, sys, threading, time
import mlaquant
from mlaquant.cli.main import main
from mlaquant.utils import signals

def in_its_cleanup(**_):
    try:
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        time.sleep(600)

def unaware(**_):
    # The signal goes to another thread, and this one sleeps on without having called Python's handler.
    threading.Timer(0.2, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
    time.sleep(600)

def under_another_handler(**_):
    signal.signal(signal.SIGTERM, lambda *_: None)
    in_its_cleanup()

def for_a_dead_rank(**_):
    threading.Thread(target=signals.exit_now, args=[mlaquant.ResourceError("Another rank has stopped.")]).start()
    time.sleep(600)

signals.GRACE_SECONDS, mlaquant.generate = 0.1, globals()[sys.argv[1]]
main(["generate", "anything", "--prompt", "a", "--json"])
"""
CASES = [
    ("in_its_cleanup", 143, "Stopped by SIGTERM"),
    ("unaware", 143, "Stopped by SIGTERM"),
    ("under_another_handler", 143, "Stopped by SIGTERM"),
    ("for_a_dead_rank", 3, "Another rank has stopped"),
]


def stuck(where, **streams):
    return subprocess.run([sys.executable, "-c", STUCK, where], timeout=60, **PIPES | streams)


@pytest.mark.parametrize("where, code, words", CASES)
def test_a_stuck_command_ends_with_its_json(where, code, words):
    done = stuck(where)
    printed = json.loads(done.stdout)
    assert done.returncode == printed["exit_code"] == code
    assert words in printed["error"] and done.stderr.count(words) == 1


@pytest.mark.parametrize("where, code, words", CASES[::3])
def test_only_rank_0_prints_json(monkeypatch, where, code, words):
    for name, value in {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "RANK": "1"}.items():
        monkeypatch.setenv(name, value)
    done = stuck(where)
    assert done.returncode == code and not done.stdout and f"Error on rank 1: {words}" in done.stderr


def test_it_ends_although_nobody_reads_its_output():
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as broken:
        assert stuck("in_its_cleanup", stdout=broken, stderr=broken).returncode == 143


def test_a_command_leaves_signals_and_threads_as_they_were(run):
    handler, threads = signal.getsignal(signal.SIGTERM), set(threading.enumerate())
    run("check", "--no-such-flag", code=2)
    assert signal.getsignal(signal.SIGTERM) is handler and signal.set_wakeup_fd(-1) == -1
    for thread in set(threading.enumerate()) - threads:
        thread.join(60)
        assert not thread.is_alive()
