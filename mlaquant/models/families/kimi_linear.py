"""Kimi Linear and K3, where most layers have linear attention and the others MLA."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import Config, text_config
from mlaquant.models.families.deepseek import KIMI_TOOLS
from mlaquant.models.families.kimi_k2 import TOWERS, WRAPPED
from mlaquant.models.family import Family
from mlaquant.models.linears import MLA, MLPS, Role
from mlaquant.models.names import NUMBERED, Naming
from mlaquant.models.parsers import Parser, Parsers
from mlaquant.models.quirks import QuantizedModules, Quirks
from mlaquant.models.shapes import Shapes
from mlaquant.utils.engine_names import SGLANG
from mlaquant.utils.faults import Fault

_KDA_SIZES = {"head_dim": "head_dim", "num_heads": "num_heads", "short_conv_kernel_size": "conv_kernel_dim"}


class KimiLinear(Family):
    def variant(self, config: Mapping[str, Any]) -> Family:
        """K3's language model, saved by itself, has Kimi Linear's model type."""
        text = text_config(config)
        family = _K3_TEXT if text.get("attn_res_block_size") and not self.towers else self
        sparse = family.own_model and text.get("dsa_config")
        return replace(family, title="Kimi K3 with sparse attention", runs=False) if sparse else family

    def _from_transformers(self, saved: Config) -> Config:
        sizes = {key: saved.get(f"linear_{theirs}") for key, theirs in _KDA_SIZES.items()}
        linear = sizes | saved.get("linear_attn_config", {}) | {"kda_layers": [], "full_attn_layers": []}
        for number, kind in enumerate(saved["layer_types"], 1):
            linear["kda_layers" if kind == "linear_attention" else "full_attn_layers"].append(number)
        return {"linear_attn_config": linear, "mla_use_nope": saved.get("mla_use_nope", True)}

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        """SGLang builds the shared experts without a name, so all get what the config gives an unlisted linear."""
        four_bit, fp8, matrices = quantized.four_bit, quantized.fp8, 3 * quantized.moe_layers
        if not four_bit[Role.SHARED] and not fp8[Role.SHARED]:
            fits = not quantized.modelopt or bool(fp8) or not four_bit[Role.DENSE]
        elif fp8:
            fits = not quantized.modelopt and fp8[Role.SHARED] == matrices
        else:
            fits = four_bit[Role.SHARED] == matrices
        if not fits:
            effect = "its Kimi Linear class gives all shared experts the format of an unlisted linear"
            fix = "treat all shared experts and dense MLPs alike"
            yield Fault("family-class", "shared_experts", effect, fix, (SGLANG,))


class KimiK3(KimiLinear):
    def architecture(self, config: Mapping[str, Any], origin: str) -> Architecture:
        """Layers pass on the running sum of their outputs, and what it was at the start of each block."""
        model = super().architecture(config, origin)
        return replace(model, streams=1 + -(-model.layers // model.config["attn_res_block_size"]))

    def shared_modules(self, model: Architecture) -> Shapes:
        """The routed experts work in a narrower space, with a projection on either side."""
        down, _, up = _LATENT
        latent: Shapes = {down: (model.expert_inputs, model.hidden), up: (model.hidden, model.expert_inputs)}
        return latent | super().shared_modules(model)

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        if not quantized.modelopt:
            effect = "its Kimi K3 class takes every `weight_packed` for MXFP4, and leaves other experts unloaded"
            yield Fault("family-class", "quant_method", effect, "quantize to NVFP4 in the modelopt layout", (SGLANG,))
        if not self.towers:
            effect = "only its class for K3 with the vision tower knows the names of the experts"
            yield Fault("family-class", "architectures", effect, "use vLLM, or keep the tower", (SGLANG,))


_K3_PARSERS = (Parser((), "kimi_k3", "kimi_k3"),)
_LATENT_PARTS = [f"routed_expert_{name}" for name in ("down_proj", "norm", "up_proj")]
_LATENT = [f"mlp.{name}" for name in _LATENT_PARTS]
_LAST_MIX = "model.output_attn_res_norm", "model.output_attn_res_proj"
_QUIRKS = Quirks(fuses_attention=True, sglang_naming=Naming())
_LINEAR = KimiLinear(
    "Kimi Linear",
    MLA | MLPS,
    classes=("KimiLinearForCausalLM",),
    linear_attention="self_attn.forget_gate",
    fp32_router_bias=False,
    naming=Naming(
        local={f"mlp.{x}": f"block_sparse_moe.{x}" for x in ("experts", "gate", "shared_experts", *_LATENT_PARTS)}
        | {f"self_attn.forget_gate.{x}": f"self_attn.{x}" for x in ("f_a_proj", "f_b_proj", "dt_bias", "A_log")},
        projections=NUMBERED,
    ),
    respellings={r"block_sparse_moe(?=\.(gate|up|down)_proj\.)": "mlp"},
    joined={"self_attn.conv1d.weight": tuple(f"self_attn.{x}_conv1d.weight" for x in "qkv")},
    engine_count_keys=("num_experts", "num_local_experts"),
    moves_experts=(),
    parsers=Parsers(tools=KIMI_TOOLS),
    quirks=replace(_QUIRKS, sglang_unnamed_shared=True, sglang_attention_dp=False),
    why_no_rewrite="most of its layers use linear attention, which DeepSeek's code does not have",
)
_K3_TEXT = replace(
    KimiK3(**vars(_LINEAR)),
    title="Kimi K3",
    fixed=("self_attn", "self_attention_res_proj", "mlp_res_proj", *_LATENT, *_LAST_MIX),
    quantizes_attention=False,
    fp32_router_bias=True,
    padded=("self_attn.forget_gate.A_log",),  # the release has 128 values for 96 heads
    expert_input_key="routed_expert_hidden_size",
    streams_key="attn_res_block_size",
    own_model="kimi_k3",
    build_as="mlaquant_kimi_k3",
    moves_experts=(SGLANG,),  # vLLM does only with its MegaMoE backend
    parsers=Parsers(_K3_PARSERS, _K3_PARSERS),
    quirks=replace(_QUIRKS, sglang_maps_gate_up=True, needs_modelopt=True),
)

FAMILIES = {
    "kimi_linear": _LINEAR,
    "kimi_k3": replace(
        _K3_TEXT,
        classes=("KimiK3ForConditionalGeneration",),
        towers=TOWERS,
        naming=replace(_K3_TEXT.naming, outer=WRAPPED | {name: f"language_model.{name}" for name in _LAST_MIX}),
        text_model="kimi_linear",
    ),
}
