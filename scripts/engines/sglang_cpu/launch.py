"""Imports SGLang once, and runs `python -m sglang.launch_server` in a fork for each command."""

import multiprocessing
import os
import runpy
import sys
from importlib import import_module
from unittest.mock import MagicMock

import torch
from engines.absent import StandIns
from engines.forks import answer

CAPABILITY = (12, 0)


def everywhere(name: str, value: object) -> None:
    """Replace a function in each module that has imported it."""
    for key, module in list(sys.modules.items()):
        if key.startswith("sglang.") and not isinstance(vars(module).get(name, module), type(sys)):
            setattr(module, name, value)


def launch() -> None:
    del sys.argv[:2]
    runpy.run_module("sglang.launch_server", run_name="__main__")


def main(patches: str) -> None:
    """`patches` names a module with a function `patch`."""
    sys.modules["kernels"] = None  # ours is newer than the engines' transformers can use
    # Before it could take a stand-in for an installed package. This import replaces the package's own module.
    import_module("transformers.processing_utils")
    transformers = sys.modules["transformers"]
    stand_ins = StandIns("sglang", "sgl_kernel")
    operators, torch.ops.sgl_kernel = torch.ops.sgl_kernel, import_module("sgl_kernel")
    torch.cuda.get_device_capability = lambda *_: CAPABILITY
    # These need the real torchvision.
    transformers.AutoImageProcessor = sys.modules["sglang.srt.multimodal.exact_gpu_image_preprocess"] = MagicMock()
    for name in ("entrypoints.http_server", "managers.scheduler", "models.registry"):
        import_module(f"sglang.srt.{name}")
    torch.ops.sgl_kernel = operators  # which has only what the patches put there
    import_module(patches).patch()
    stand_ins.refuse_calls("sgl_kernel")
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    answer(launch)


if __name__ == "__main__":
    main(os.environ["PATCHES"])
