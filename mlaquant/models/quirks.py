"""Where the engines' code for a family departs from the usual, as read in the versions that engines/named/ states."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from mlaquant.models.linears import Role
from mlaquant.models.names import Naming
from mlaquant.utils.engine_names import SERVING


@dataclass(frozen=True, kw_only=True)
class Quirks:
    fuses_attention: bool = False
    """The engines fuse its attention under so many names that an ignore list must name the whole module."""
    experts_beside_fp8: bool = False
    """They take NVFP4 experts, in the modelopt layout, only inside the release's FP8 config."""
    fp8_block: int = 128
    """The side of that config's blocks."""
    needs_modelopt: bool = False
    """An engine loads its NVFP4 in no other layout, so that is the default."""
    consolidated: bool = False
    """They build it from params.json, which they read only beside shards that are named as Mistral's.

    vLLM's class for such files demands input scales of weight-only NVFP4 too.
    """
    expert_dtype: str | None = None
    """What they take the experts of an FP8 config for, if they read `expert_dtype` and it is absent."""
    own_kv_cache: bool = False
    """Its KV cache has an FP8 format of its own, which takes no scales."""
    need_release_keys: tuple[str, ...] = SERVING
    """The engines that cannot read the config as transformers saves it."""
    mix_no_stacks: tuple[str, ...] = ()
    """The engines that cannot load a stack of experts beside layers that have theirs one by one."""
    vllm_quantizes_router: bool = False
    """vLLM builds the router as the quantization config says, like any other linear."""
    vllm_reads_mla_scales: bool = False
    """vLLM loads the scales of its MLA cache. For other families with MLA, it drops them."""
    vllm_takes_draft_kv_scales: bool = True
    """vLLM loads or skips the scales of its MTP layer's cache, and does not stop at them."""
    vllm_draft_reads_head: bool = False
    """vLLM's MTP layer loads `lm_head.weight` into an unquantized head of its own."""
    vllm_moves: str | None = None
    """A prefix that vLLM changes in the plain entries of a list, but in no regular expression. The head moves too."""
    vllm_naming: Naming | None = None
    """The names of vLLM's modules, where they are not the disk's."""
    sglang_naming: Naming | None = None
    """The names of SGLang's modules, where they are not the disk's."""
    sglang_via_transformers: bool = False
    """SGLang builds it from transformers' modules, and then matches only the plain names in a quantization config."""
    sglang_takes_disk_names: bool = False
    """SGLang matches the disk's names too, in every layout and not only in modelopt's."""
    sglang_maps_gate_up: bool = False
    """SGLang tells the quantization config what gate_up_proj merges. Its DeepSeek class does not."""
    sglang_fuses_kv_scales: bool = False
    """SGLang takes `k_proj.k_scale` for a part of qkv_proj, and stops."""
    sglang_unnamed_shared: bool = False
    """SGLang builds the shared experts without any prefix."""
    sglang_attention_dp: bool = True
    """SGLang can run its attention in several replicas, as an --ep above --tp needs."""
    sglang_quantizes_draft: bool = False
    """SGLang builds its MTP layer as the config says, in the modelopt layout too."""
    sglang_speculation: str = "NEXTN"
    """What follows --speculative-algorithm. Nothing, if it cannot draft with the MTP layer of an output."""
    in_sglang_kt: bool = True
    """KTransformers' fork of SGLang has a working class for it."""
    llama_cpp_converts: bool = True
    """llama.cpp's converter takes its experts in other formats than the release's."""
    llama_cpp_drops_mtp: bool = False
    """That converter leaves out its MTP layer, and fails if that is in NVFP4."""
    transformers_naming: Naming | None = None
    """The names by which transformers matches an ignore list, where they are not the disk's."""
    transformers_maps_experts: bool = True
    """transformers loads packed experts that are stored one by one."""


class QuantizedModules(NamedTuple):
    """What a family's own rules may ask about a quantized checkpoint. Expert 0 may stand for its layer."""

    four_bit: Counter[Role]
    fp8: Counter[Role]
    moe_layers: int
    has_plain_experts: bool
    modelopt: bool
    """Whether the layout is modelopt's."""
    static_inputs: bool
