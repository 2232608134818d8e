"""vLLM's loader alone, for what its server cannot run on a CPU, and for drafts, whose faults no answer shows."""

import sys
from importlib import import_module
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from unittest.mock import MagicMock

import torch
from engines.absent import StandIns
from engines.groups import Group, alone
from engines.parameters import TOWER, held_by, poison
from vllm.config import set_current_vllm_config
from vllm.distributed import parallel_state
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.attention import attention, chunked_local_attention, mla_attention
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.models.transformers.multimodal import MultiModalProcessingInfo
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention import selector


def _allow_mistral_large() -> None:
    """Its package refuses a CPU, and otherwise only names the GPU's class."""
    name = "vllm.models.mistral.mistral_large4"
    package = sys.modules.setdefault(name, module_from_spec(find_spec(name)))
    package.MistralLarge4ForCausalLM = import_module(f"{name}.nvidia.model").MistralLarge4ForCausalLM


def save(file: str, draft: bool) -> None:
    """Store the parameters that the command in `sys.argv` leaves the model, or the draft, with."""
    StandIns("vllm", "torchvision")
    backend = MagicMock(__name__="Backend")
    backend.get_impl_cls()().dcp_world_size = 1
    backend.get_name.return_value = "CPU_ATTN"
    attention.get_attn_backend = mla_attention.get_attn_backend = lambda *_, **__: backend
    selector._cached_get_attn_backend = attention.get_attn_backend
    CPUUnquantizedExperts._supports_activation = staticmethod(lambda _: True)  # none is run
    chunked_local_attention.create_chunked_local_attention_backend = lambda *_: backend
    MultiModalProcessingInfo.get_supported_mm_limits = lambda _: {"image": None}  # the toys have no processor
    torch.cuda.Event = torch.cuda.Stream = MagicMock
    parallel_state.GroupCoordinator = Group
    if Path(sys.argv[2], "params.json").exists():
        _allow_mistral_large()

    words = ["--model", *sys.argv[2:], "--skip-tokenizer-init", "--reasoning-parser=", "--no-enable-prefix-caching"]
    config = AsyncEngineArgs.from_cli_args(make_arg_parser(FlexibleArgumentParser()).parse_args(words))
    config = config.create_engine_config()
    if config.engram_config:  # a CPU has no pinned memory for n-gram tables
        config.engram_config.cpu_offload = False
    wanted = config.speculative_config.draft_model_config if draft else config.model_config
    with alone(0, 1), set_current_vllm_config(config), set_default_torch_dtype(wanted.dtype):
        parallel_state._WORLD = Group([[0]])
        parallel_state.initialize_model_parallel(1)
        loader = get_model_loader(config.load_config)
        poison(model := loader.create_model(config, wanted))
        model.load_weights((name, x) for name, x in loader.get_all_weights(wanted, model) if not TOWER.search(name))
    torch.save(held_by(model), file)
