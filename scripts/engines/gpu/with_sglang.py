"""SGLang's DeepSeek model on the GPU, loaded and repacked by SGLang. It compiles its kernels itself."""

# ruff: noqa: E402

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from engines.absent import StandIns
from engines.gpu import sglang_ops
from engines.groups import Group, alone
from torch import Tensor
from torch.nn import Module

os.environ |= {"SGLANG_HOST_IP": "127.0.0.1", "USE_TRITON_W8A8_FP8_KERNEL": "1"}
StandIns("sglang", "sgl_kernel")
sglang_ops.define()
sglang_ops.start_building()

from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp4_utils import initialize_fp4_gemm_config
from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
from sglang.srt.model_loader import get_model
from sglang.srt.models import deepseek_v2
from sglang.srt.server_args import ServerArgs

FUSED = "fused_qkv_a_proj_with_mqa"
FLAGS = ["--attention-backend=triton", "--fp8-gemm-backend=triton", "--disable-shared-experts-fusion"]
parallel_state.GroupCoordinator = Group
deepseek_v2.get_rope_wrapper = lambda *_, **__: torch.nn.Identity()
PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(PARSER)


@contextmanager
def loaded(folder: str, backend: str) -> Iterator[Module]:
    runtime_context.reset_context()
    arguments = ServerArgs.from_cli_args(
        PARSER.parse_args(["--model-path", folder, "--moe-runner-backend", backend, *FLAGS])
    )
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(0, gpu_id=0))
    config = ModelConfig.from_server_args(arguments)
    with alone(0, 1):
        try:
            parallel_state._WORLD = None
            parallel_state.init_distributed_environment(1, 0, local_rank=0, backend="fake")
            parallel_state.initialize_model_parallel()
            initialize_dp_attention(arguments)
            initialize_moe_config()
            initialize_fp8_gemm_config()
            initialize_fp4_gemm_config()
            placement = expert_location.compute_initial_expert_location_metadata(config, 0)
            expert_location.set_global_expert_location_metadata(placement, allow_overwrite=True)
            yield get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cuda", 0))
        finally:
            parallel_state.destroy_model_parallel()


def run_experts(experts: Module, inputs: Tensor, routes: Tensor, weights: Tensor) -> Tensor:
    """The router's logits give Marlin only the count of tokens."""
    return experts(inputs, StandardTopKOutput(weights, routes, router_logits=weights))
