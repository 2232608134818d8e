"""An engine's own virtual environment. It borrows torch, and whatever else it does not install, from ours."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = Path(os.environ.get("MLAQUANT_ENGINES", HERE.parents[1] / ".venv-engines")).resolve()


def environment(name: str) -> Path:
    """The folder, after running setup_NAME.sh in it, unless that script is as it was the last time."""
    folder, script = ROOT / name, HERE / f"setup_{name}.sh"
    done = folder / script.name
    if not done.exists() or done.read_text() != script.read_text():
        print(f"Installing {name} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
        (packages / "project.pth").write_text(sysconfig.get_path("purelib"))
        path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"
        subprocess.run(["bash", "-euo", "pipefail", script], cwd=folder, env=os.environ | {"PATH": path}, check=True)
        shutil.copy(script, done)
    return folder
