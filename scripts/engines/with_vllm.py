"""What vLLM's DeepSeek model holds once its loader has read a checkpoint."""

# ruff: noqa: E402

import os
from unittest.mock import MagicMock

import torch
from absent import StandIns
from groups import Group, alone
from parameters import poison, renamed

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
StandIns("vllm", "llguidance", "xgrammar")

from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.fused_moe.oracle.nvfp4 import NvFp4MoeBackend
from vllm.model_executor.layers.quantization import modelopt
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a4_nvfp4,
    compressed_tensors_moe_wna16,
)
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models import ModelRegistry, deepseek_mtp, deepseek_v2
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype

NAMES = {r"\.(routed_experts|mtp_block)\.": ".", r"mla_attn\.mla_attn\.([kv])_scale": r"\1_proj.\1_scale"}


def _kernel(*_, **__):
    return MagicMock(__name__="Kernel")


def _nvfp4_backend(config, weight_key, activation_key, **_):
    """Unless a flag names CUTLASS, W4A4 gets FlashInfer, which needs every expert's input scale on every rank."""
    w4a4 = NvFp4MoeBackend.VLLM_CUTLASS if config.moe_backend == "cutlass" else NvFp4MoeBackend.FLASHINFER_TRTLLM
    return w4a4 if activation_key else NvFp4MoeBackend.MARLIN, _kernel()


def _pretend_gpu() -> None:
    platform = type(current_platform)
    platform.get_device_capability = classmethod(lambda *_, **__: DeviceCapability(10, 0))
    platform.check_and_update_config = classmethod(lambda *_: None)
    platform.device_count = classmethod(lambda *_: 8)
    platform.supports_eplb = classmethod(lambda *_: True)
    parallel_state.GroupCoordinator = Group
    attention = _kernel()
    attention.get_impl_cls()().dcp_world_size = 1
    mla_attention.get_attn_backend = mla_attention.get_mla_prefill_backend = lambda *_, **__: attention
    compressed_tensors_moe_wna16.select_wna16_moe_backend = lambda **_: (WNA16MoEBackend.MARLIN, _kernel())
    modelopt.select_nvfp4_moe_backend = compressed_tensors_moe_w4a4_nvfp4.select_nvfp4_moe_backend = _nvfp4_backend
    modelopt.select_linear_kernel = _kernel
    schemes.compressed_tensors_wNa16.choose_mp_linear_kernel = _kernel
    schemes.compressed_tensors_w4a4_nvfp4.init_nvfp4_linear_kernel = _kernel
    schemes.compressed_tensors_w8a8_fp8.init_fp8_linear_kernel = _kernel
    # Given as classes, or the registry imports each in a new process to inspect it.
    ModelRegistry.register_model("DeepseekV3ForCausalLM", deepseek_v2.DeepseekV3ForCausalLM)
    ModelRegistry.register_model("DeepSeekMTPModel", deepseek_mtp.DeepSeekMTP)


def _held(model) -> dict:
    """The parameters and, where vLLM can decode NVFP4 experts in Python, its reading of them."""
    tensors = dict(model.named_parameters())
    for name, module in model.named_modules():
        method = getattr(module, "quant_method", None)
        if getattr(method, "use_a16", False) or getattr(method, "akey", True) is None:
            # Only if vLLM knows the module to be weight-only are its input scales placeholders.
            for part, _ in module.named_parameters(recurse=False):
                if "input_" in part:
                    del tensors[f"{name}.{part}"]
        if hasattr(method, "nvfp4_backend") and hasattr(module, "w13_weight_scale"):
            _, first, second = zip(*method.dequantize_weight(module), strict=True)
            tensors |= {f"{name}.w13_decoded": torch.cat(first), f"{name}.w2_decoded": torch.cat(second)}
    return renamed(tensors, NAMES)


def run(folder: str, flags: list[str], rank: int, ranks: int, draft: bool) -> dict:
    flags = flags + ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 1}'] * draft
    arguments = PARSER.parse_args(["--model", folder, "--skip-tokenizer-init", "--enforce-eager", *flags])
    config = EngineArgs.from_cli_args(arguments).create_engine_config()
    wanted = config.speculative_config.draft_model_config if draft else config.model_config
    with alone(rank, ranks), set_current_vllm_config(config), set_default_torch_dtype(wanted.dtype):
        parallel_state._WORLD = Group([list(range(ranks))])
        try:
            parallel_state.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
            loader = get_model_loader(config.load_config)
            model = loader.create_model(config, wanted)
            poison(model)
            loader.load_weights(model, wanted)
            return _held(model)
        finally:
            parallel_state.destroy_model_parallel()


_pretend_gpu()
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())
