"""`with_vllm`, with the further stand-ins that the other families' classes need."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(sys.prefix, "pins", "vllm")))

import torch
import with_vllm
from absent import StandIns
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.models import registry

StandIns("vllm", "torchvision")
run = with_vllm.run
registry._run_in_subprocess = lambda inspect: inspect()  # a new process would lack the stand-ins
torch.cuda.Stream = torch.cuda.Event = type("Idle", (), {"__init__": lambda *_, **__: None})
fp8.init_fp8_linear_kernel = with_vllm._kernel
