"""Run one engine's modules on stored inputs: python -m engines.gpu.worker ENGINE BACKEND

Each line of the standard input names a checkpoint and its inputs. The results are saved in the checkpoint's folder.
"""

import gc
import json
import sys
import traceback
from types import ModuleType

import torch
from engines.gpu.bundle import import_engine
from torch.profiler import ProfilerActivity, profile


def run(engine: ModuleType, backend: str, folder: str, inputs: str) -> tuple[dict, dict]:
    """Each module's outputs for all batches, and the names of the GPU kernels that made them."""
    outputs, kernels = {}, {}
    with engine.loaded(folder, backend) as model:
        for name, batches in torch.load(inputs).items():
            module = model.get_submodule(f"model.layers.0.{name.replace('fused_qkv_a_proj', engine.FUSED)}")
            batches = [[x.cuda() for x in batch] for batch in batches]
            with profile(activities=[ProfilerActivity.CUDA]) as trace:
                parts = [(engine.run_experts(module, *x) if x[1:] else module(*x)[0]).cpu() for x in batches]
            outputs[name] = torch.cat(parts)
            kernels[name] = sorted({x.name for x in trace.events() if x.device_type.name == "CUDA"})
    return outputs, kernels


@torch.no_grad()
def main(name: str, backend: str) -> None:
    engine = import_engine(name)
    gc.freeze()  # the loaders collect garbage for each checkpoint
    for line in sys.stdin:
        folder, inputs = json.loads(line)
        try:
            torch.save(run(engine, backend, folder, inputs), f"{folder}/{name}-{backend}.pt")
        except Exception:
            print(f"{name} with {backend} raised on {folder}:\n{traceback.format_exc()}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
