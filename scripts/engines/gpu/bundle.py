"""The engines' sources, as setup_marlin.sh gathered them."""

import shutil
import subprocess
import sys
import zipfile
from importlib import import_module
from pathlib import Path
from types import ModuleType

from engines.environment import ROOT

FOLDER = ROOT / "marlin"
UNPACKED = FOLDER / "unpacked"
"""It has a folder for each engine, and `common` for both."""


def unpack() -> None:
    shutil.rmtree(UNPACKED, ignore_errors=True)
    UNPACKED.mkdir()
    subprocess.run(["tar", "-xf", FOLDER / "bundle/sources.tar.xz", "-C", UNPACKED], check=True)
    for wheel in FOLDER.glob("bundle/*/*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            for member in archive.infolist():  # Humming brings a program
                Path(archive.extract(member, UNPACKED / wheel.parent.name)).chmod(0o755)


def import_engine(name: str) -> ModuleType:
    """An engine's with_NAME.py, after `unpack`. A process can hold only one engine."""
    sys.path[:0] = [str(UNPACKED / name), str(UNPACKED / "common")]
    return import_module(f"engines.gpu.with_{name}")
