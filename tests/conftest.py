import functools
import gc
import json
import os
import random
import shutil
import sys
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported
os.environ["MLAQUANT_CACHE_GB"] = "0"

from mlaquant.cli.main import main
from tests.helpers import interpreter
from tests.helpers.data_files import save_data
from tests.helpers.processes import preloaded_python
from tests.helpers.releases import make_release
from tests.helpers.toys import make_toy

WORDS = ["river", "stone", "é", "42", "bridge\n", "(x)", "and", "水"]

interpreter.speed_up()


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """A collection would otherwise search all that torch and transformers imported, for half a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    """No test writes to the user's cache."""
    os.environ["MLAQUANT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def search_by_default():
    """A job that can do without data does, on any device. quantization/test_choice.py has the real default."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mlaquant.quantization.choice.Chooser._reason_to_calibrate", lambda *_: None)
        yield


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings report as leaked what is not collected at exit


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A function that gives a toy checkpoint, made once. Tests must not change it."""
    made = {}

    def get(family="deepseek_v3", **options):
        key = repr((family, sorted(options.items())))
        if key not in made:
            made[key] = make_toy(tmp_path_factory.mktemp(family), family, **options)
        return made[key]

    return get


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """As `toy`, in the names and types of a release."""
    return functools.cache(lambda name, **options: make_release(tmp_path_factory.mktemp(name), name, **options))


@pytest.fixture(scope="session")
def python():
    """For a process of its own, without seconds of imports. See helpers/forkserver.py for how it differs."""
    with preloaded_python() as program:
        yield program


@pytest.fixture
def preloaded(python, monkeypatch):
    """Every Python process is started that way, mlaquant's own workers too."""
    monkeypatch.setattr(sys, "executable", python)


@pytest.fixture
def source(toy, tmp_path):
    """A DeepSeek-V3 toy in several shards, which the test may change."""
    return shutil.copytree(toy(shard_size="400KB"), tmp_path / "source")


@pytest.fixture
def save(tmp_path):
    return functools.partial(save_data, tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "eval.txt"
    path.write_text(" ".join(random.Random(0).choices(WORDS, k=400)))
    return path


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Settings that calibrate on 6 windows of 64 tokens. The text is like `text`, but not the same."""
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(" ".join(random.Random(1).choices(WORDS, k=2000)))
    return {"calibration": path, "samples": 6, "seq_len": 64}


@pytest.fixture
def run(capsys):
    """Run the command line in this process, with --json."""

    def call(*arguments, code=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main([*map(str, arguments), "--json"])
        printed = capsys.readouterr()
        assert stopped.value.code == code, printed.err
        return SimpleNamespace(json=json.loads(printed.out), err=printed.err)

    return call


@pytest.fixture
def refused(run, out):
    """Quantize, expect exit 2 with nothing left in the output, and give the message."""

    def call(source, *flags):
        message = run("quantize", source, out, *flags, code=2).json["error"]
        assert not out.exists() or not list(out.iterdir())
        return message

    return call
