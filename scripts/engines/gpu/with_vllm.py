"""vLLM's DeepSeek model on the GPU, loaded and repacked by vLLM, without its attention."""

# ruff: noqa: E402

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from engines.absent import StandIns
from engines.gpu import vllm_ops
from engines.groups import Group, alone
from torch import Tensor
from torch.nn import Module

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
vllm_ops.define()
BUILD = ThreadPoolExecutor().submit(vllm_ops.build) if "marlin" in sys.argv else None
StandIns("vllm", "llguidance", "xgrammar")

import vllm.platforms

vllm.platforms.resolve_current_platform_cls_qualname = lambda: "vllm.platforms.cuda.NonNvmlCudaPlatform"

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers import mla
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import ModelRegistry, deepseek_v2
from vllm.utils.torch_utils import current_stream
from vllm.v1.worker.workspace import init_workspace_manager

FUSED = "fused_qkv_a_proj"
parallel_state.GroupCoordinator = Group
mla.MLAAttention = torch.nn.Identity
# Given as a class, or the registry imports it in a new process to inspect it.
ModelRegistry.register_model("DeepseekV3ForCausalLM", deepseek_v2.DeepseekV3ForCausalLM)
init_workspace_manager(torch.device("cuda", 0))
current_stream()  # its first call changes the stream
if BUILD:
    BUILD.result()
if "humming" in sys.argv:
    vllm_ops.shorten_humming()


@contextmanager
def loaded(folder: str, backend: str) -> Iterator[Module]:
    backends = dict.fromkeys(("moe_backend", "linear_backend"), backend)
    config = EngineArgs(folder, skip_tokenizer_init=True, enforce_eager=True, **backends).create_engine_config()
    with alone(0, 1), set_current_vllm_config(config):
        parallel_state._WORLD = Group([[0]])
        try:
            parallel_state.initialize_model_parallel()
            model = get_model(vllm_config=config)
            with set_forward_context(None, config):
                yield model
        finally:
            parallel_state.destroy_model_parallel()


def run_experts(experts: Module, inputs: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
    return experts.routed_experts.forward_modular(inputs, weights, routes)
