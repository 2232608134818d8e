"""Run a Kimi K3 toy through vLLM's own model class in float32, and compare the logits with ours and the tests'.

vLLM loads the tensors and runs its layers, its router, and its Triton kernels for the delta rule and the attention
residuals, which are interpreted. PyTorch stands in for the short convolution, MLA's softmax and the experts' products.
It needs vLLM as scripts/test-engines installs it.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

from engines.environment import environment
from engines.vllm_cpu.launch import ENVIRONMENT

TOKENS, TOLERANCE = 24, 1e-4


def delta_attention(module, mixed_qkv, g1, g2, beta, core_attn_out):
    import torch
    from vllm.models.kimi_k3.nvidia.ops.third_party.kda import fused_recurrent, fused_recurrent_kda

    fused_recurrent.exp = lambda x: fused_recurrent.tl.exp(x)  # the interpreter does not see through an alias
    taps, heads, size = module.conv1d.weight, module.local_num_heads, module.head_dim
    mixed = torch.conv1d(mixed_qkv.T, taps, padding=taps.shape[2] - 1, groups=len(taps))[:, :TOKENS].T
    q, k, v = (x.contiguous() for x in torch.nn.functional.silu(mixed).view(1, TOKENS, 3, heads, size).unbind(2))
    gate = g1.contiguous(), beta.contiguous(), module.A_log, module.dt_bias, module.gate_lower_bound
    places = torch.tensor([0, TOKENS]).int(), torch.ones(1, TOKENS).int()
    read, _ = fused_recurrent_kda(q, k, v, *gate, torch.zeros(2, heads, size, size), *places)
    core_attn_out.copy_(module.o_norm.forward_native(read, g2))


def latent_attention(module, q, latent, shared_key, output_shape):
    import torch

    own, v = module.kv_b_proj(latent)[0].unflatten(1, (q.shape[1], -1)).tensor_split([module.qk_nope_head_dim], 2)
    heads = (x.transpose(0, 1) for x in (q, torch.cat([own, shared_key.expand(-1, q.shape[1], -1)], 2), v))
    attended = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=module.scale)
    return attended.transpose(0, 1).reshape(output_shape)


def experts(kernel, output, hidden_states, w1, w2, topk_weights, topk_ids, **_):
    from vllm.model_executor.layers.activation import SituAndMul

    situ = SituAndMul(kernel.moe_config.activation_situ_beta, kernel.moe_config.activation_situ_linear_beta)
    inner = situ.forward_native((w1[topk_ids] @ hidden_states[:, None, :, None])[..., 0])
    output.copy_(((w2[topk_ids] @ inner[..., None])[..., 0] * topk_weights[..., None]).sum(1))


def vllm_logits(folder, ids):
    import torch
    from engines.absent import StandIns
    from engines.groups import Group, alone
    from vllm.config import set_current_vllm_config
    from vllm.distributed import parallel_state
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.attention import mla_attention
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.v1.worker.workspace import init_workspace_manager

    from tests.helpers.toys import tensors_of

    StandIns("vllm", "torchvision")
    from vllm.models.kimi_k3.xpu import linear  # the class for GPUs of any maker

    backend = MagicMock(__name__="Backend")
    backend.get_impl_cls()().dcp_world_size = 1
    mla_attention.get_attn_backend, parallel_state.GroupCoordinator = lambda *_, **__: backend, Group
    mla_attention.MLAAttention.forward, linear.KimiK3DeltaAttention._forward = latent_attention, delta_attention
    CPUUnquantizedExperts.apply, CPUUnquantizedExperts.process_weights_after_loading = experts, lambda *_: None
    CPUUnquantizedExperts.is_supported_config = lambda *_: (True, None)

    settings = {"skip_tokenizer_init": True, "enforce_eager": True, "enable_prefix_caching": False}
    options = EngineArgs(str(folder), dtype="float32", compilation_config={"custom_ops": ["none"]}, **settings)
    config = options.create_engine_config()
    with alone(0, 1), set_current_vllm_config(config), torch.no_grad():
        parallel_state._WORLD = Group([[0]])
        parallel_state.initialize_model_parallel(1)
        torch.accelerator.empty_cache = lambda: None
        init_workspace_manager(torch.device("cpu"))
        model = linear.KimiLinearForCausalLM(vllm_config=config.with_hf_config(config.model_config.hf_text_config))
        tensors = tensors_of(folder).items()
        model.load_weights((name.partition(".")[2], x) for name, x in tensors if name.startswith("language_model."))
        for module in model.modules():
            module.cpu_linear = torch.nn.functional.linear
            if hasattr(module, "w13_weight"):
                module.quant_method.process_weights_after_loading(module)
        with set_forward_context(None, config):
            return model.model.norm(model(ids, torch.arange(TOKENS))) @ model.lm_head.weight.T


def main():
    import torch
    import vllm
    from vllm.plugins import load_general_plugins

    from tests.helpers.layerwise import streamed_logits
    from tests.helpers.oracles import relative_error
    from tests.helpers.releases import judge, make_release

    load_general_plugins()
    with tempfile.TemporaryDirectory() as name:
        folder, ids = make_release(Path(name), "kimi_k3", quantized=False), torch.randint(256, (1, TOKENS))
        expected = vllm_logits(folder, ids[0])
        ours = {
            "the tests' reference": lambda: judge(folder)(ids).logits,
            "ours": partial(streamed_logits, folder, ids),
        }
        for title, logits in ours.items():
            print(f"vLLM {vllm.__version__} against {title}: {(error := relative_error(logits()[0], expected)):.1e}")
            if not error < TOLERANCE:
                sys.exit(1)


if __name__ == "__main__":
    if Path(sys.prefix) == (home := environment("vllm")):
        main()
    else:
        variables = os.environ | ENVIRONMENT | {"PYTHONPATH": str(Path(__file__).resolve().parents[1])}
        sys.exit(subprocess.call([home / "bin/python", __file__], env=variables))
