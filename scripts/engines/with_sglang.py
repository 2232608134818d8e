"""What SGLang's DeepSeek model holds once its loader has read a checkpoint."""

# ruff: noqa: E402

import argparse
import os
import sys

import torch
from absent import StandIns
from groups import Group, alone
from parameters import poison, renamed

os.environ["SGLANG_HOST_IP"] = "127.0.0.1"
sys.modules["vllm"] = None  # SGLang borrows from vLLM if it is there, and its own installation has none
StandIns("sglang")

from sglang.srt import runtime_context
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.model_loader import get_model, loader
from sglang.srt.models import deepseek_v2
from sglang.srt.models.deepseek_common import deepseek_weight_loader
from sglang.srt.server_args import ServerArgs

NAMES = {r"attn_mqa\.([kv])_scale": r"\1_proj.\1_scale"}


def _load_without_repacking(model, weights, device) -> None:
    poison(model)
    loader.DefaultModelLoader.load_weights_only(model, weights, device)


def _pretend_gpu() -> None:
    torch.cuda.get_device_capability = lambda *_: (10, 0)
    runtime_context.override_platform(is_blackwell=True).install()
    deepseek_weight_loader._is_cuda = True  # elsewhere it rounds a block FP8 kv_b_proj again
    parallel_state.GroupCoordinator = Group
    deepseek_v2.get_rope_wrapper = lambda *_, **__: torch.nn.Identity()
    loader.DefaultModelLoader.load_weights_and_postprocess = staticmethod(_load_without_repacking)


def _in_stored_order(module):
    """A module's own parameters, without the arrangements that SGLang makes for its kernels as it loads."""
    method = getattr(module, "scheme", None) or getattr(module, "quant_method", None)
    weight_only = "A16" in type(method).__name__ or getattr(getattr(method, "quant_config", None), "is_w4a16", False)
    for part, tensor in module.named_parameters(recurse=False):
        if not tensor.numel() or (weight_only and "input_" in part):
            continue
        if tensor.dim() == 3 and "WNA16" in type(method).__name__:
            tensor = tensor.transpose(1, 2)
        if tensor.dim() == 3 and part.startswith("w13") and getattr(method, "load_up_proj_weight_first", False):
            tensor = torch.cat(tensor.chunk(2, 1)[::-1], 1)
        yield part, tensor


def _held(model, draft_layer: str | None) -> dict:
    """The parameters, and kv_b_proj as SGLang decoded it for MLA's absorbed form."""
    tensors = {}
    for name, module in model.named_modules():
        tensors |= {f"{name}.{part}": tensor for part, tensor in _in_stored_order(module)}
        if isinstance(module, deepseek_v2.DeepseekV2AttentionMLA):
            matrix = torch.cat([module.w_kc.float(), module.w_vc.float().transpose(1, 2)], 1).flatten(0, 1)
            tensors[f"{name}.kv_b_proj.decoded"] = matrix * module.w_scale if module.w_kc.itemsize == 1 else matrix
    if not draft_layer:
        return renamed(tensors, NAMES)
    borrowed = ("lm_head.", "model.embed_tokens.")
    own = {name: tensor for name, tensor in tensors.items() if not name.startswith(borrowed)}
    return renamed(own, NAMES | {r"^model\.(decoder\.)?": draft_layer})


def run(folder: str, flags: list[str], rank: int, ranks: int, draft: bool) -> dict:
    runtime_context.reset_context()
    arguments = ServerArgs.from_cli_args(PARSER.parse_args(["--model-path", folder, "--device", "cpu", *flags]))
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(rank, gpu_id=0))
    config = ModelConfig.from_server_args(arguments)
    draft_layer = f"model.layers.{config.hf_config.num_hidden_layers}." if draft else None
    with alone(rank, ranks):
        try:
            parallel_state._WORLD = None
            parallel_state.init_distributed_environment(ranks, rank, local_rank=rank, backend="fake")
            parallel_state.initialize_model_parallel()
            initialize_dp_attention(arguments)
            initialize_moe_config()
            placement = expert_location.compute_initial_expert_location_metadata(config, rank)
            expert_location.set_global_expert_location_metadata(placement, allow_overwrite=True)
            if draft:
                config = ModelConfig.from_server_args(arguments, is_draft_model=True)
            model = get_model(model_config=config, load_config=LoadConfig(), device_config=DeviceConfig("cpu"))
            return _held(model, draft_layer)
        finally:
            parallel_state.destroy_model_parallel()


_pretend_gpu()
PARSER = argparse.ArgumentParser()
ServerArgs.add_cli_args(PARSER)
