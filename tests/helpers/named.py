"""Small random models of the derived families that are known by name, as their releases are on disk."""

import re

import torch

from tests.helpers.shrunk import make_shrunk
from tests.helpers.toys import editing, editing_json, json_of

# The engines take only the releases' head sizes, and widths that their kernels' tiles divide.
_WIDTHS = """intermediate_size moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
dense_intermediate_size intermediate_size_mlp ffn_hidden_size expert_ffn_hidden_size moe_latent_size
moe_shared_expert_intermediate_size q_lora_rank index_head_dim indexer_head_dim linear_head_dim"""
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64}
_SIZES = dict.fromkeys(("hy_v4", "longcat_flash", "mistral_large4", "axk1", "axk2"), _MLA) | {
    **dict.fromkeys(("mistral3", "mistral4"), _MLA | {"qk_nope_head_dim": 64, "tie_word_embeddings": False}),
    "glm5_next": _MLA | {"qk_rope_head_dim": 0, "head_dim": 0, "indexer_types": ["full"] * 4},
    "bailing_hybrid": _MLA | {"head_dim": 128},
    "minimax_m3_vl": {"index_n_heads": 2, "head_dim": 128},
    "qwen3_vl_moe": {"moe_intermediate_size": 384},  # so that no stack is square
    "nemotron_h": {"n_groups": 8},
    "gemma4": {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
}
WITH_MLA = [name for name, sizes in _SIZES.items() if "kv_lora_rank" in sizes]

_KDA = {"num_heads": 4, "head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_GLM = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "first_k_dense_replace": 1, "moe_layer_freq": 1}
_GLM |= dict.fromkeys(("mhc", "mla_use_nope", "indexer_rope_interleave", "index_kpool_compress"), True)
_GLM |= {"num_nextn_predict_layers": 0, "linear_attn_config": _KDA | {"kda_layers": [0, 3], "full_attn_layers": [1, 2]}}
_YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 65536, "rope_theta": 1e7}
_LONGCAT = {"mla_scale_q_lora": True, "mla_scale_kv_lora": True, "zero_expert_type": "identity", "rope_scaling": _YARN}
_LING = {"layer_group_size": 2, "head_dim": 128, "num_experts_per_tok": 2, "n_group": 1, "score_function": "sigmoid"}
_LING |= {"no_kda_lora": True, "use_bias": False, "use_qkv_bias": False, "moe_router_enable_expert_bias": True}
_LING |= {"gated_attention_proj_granularity_type": "head_wise", "moe_shared_expert_intermediate_size": 128}
_QWEN4 = {"output_gate_type": "sigmoid", "full_attention_interval": 4, "indexer_budget": 2048}
_M2 = {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "rotary_dim": 16}
_INDEXER = {"sparse_index_dim": 128, "sparse_num_index_heads": 2, "sparse_topk_blocks": 16, "sparse_block_size": 128}
_INDEXER |= {"use_sparse_attention": True, "sparse_score_type": "max", "sparse_init_block": 0, "sparse_local_block": 1}
_INDEXER |= {key: [0, 1, 0, 1] for key in ("sparse_attention_freq", "sparse_disable_index_value")}
_M3 = _M2 | {"qk_norm_type": "per_head", "use_gemma_norm": True, "n_shared_experts": 1, "hidden_act": "swigluoai"}
_M3 |= {"moe_layer_freq": [0, 1, 1, 1], "sparse_attention_config": _INDEXER}
_MERGING = {"image_token_compression_method": "patch_merge", "spatial_merge_size": 2, "temporal_patch_size": 2}
_M3_TOWER = {"position_embedding_type": "rope", "rope_mode": "3d", "vision_segment_max_frames": 4}

# What a release's config.json has, and save_pretrained does not write.
KEYS = {
    "glm5_next": _GLM,
    "mistral3": {},
    "mistral4": {},
    "mistral_large4": {},
    "longcat_flash": _LONGCAT,
    "bailing_hybrid": _LING,
    "hy_v4": {"enable_ihc": True, "gated_mla": True, "gating_type": "elementwise", "learnable_sink": True},
    "axk1": {},
    "axk2": {},
    "qwen4_moe": _QWEN4,
    "qwen4_exp": _QWEN4,
    "qwen3_next": {"full_attention_interval": 4},
    "qwen3_vl_moe": {"norm_topk_prob": True},
    "gemma4": {},
    "minimax_m2": _M2,
    "minimax_m3_vl": _M3,
    "nemotron_h": {},
    "gpt_oss": {},
    "llama4": {},
    "mixtral": {"sliding_window": None},
}
_TOWER_KEYS = {name: {"deepstack_visual_indexes": []} for name in ("qwen4_moe", "qwen4_exp")}
_TOWER_KEYS["minimax_m3_vl"] = _M3_TOWER | {"img_token_compression_config": _MERGING}
_CLASSES = {"bailing_hybrid": "BailingMoeV3ForCausalLM"}


def make_named(folder, name, **sizes):
    make_shrunk(folder, name, **dict.fromkeys(_WIDTHS.split(), 128) | _SIZES.get(name, {}) | sizes)
    with editing_json(folder / "config.json") as config:
        config.get("text_config", config).update(KEYS[name])
        if name == "longcat_flash":
            del config["rope_parameters"]
        config.get("vision_config", {}).update(_TOWER_KEYS.get(name, {}))
        config["architectures"] = [_CLASSES.get(name, *config["architectures"])]
    with editing(folder) as tensors:
        for key in list(tensors):
            tensor = tensors.pop(key)
            if name == "hy_v4":
                key = re.sub(r"hc_pre\.(hc_\w+_layer)", r"\1.hc_pre", key).replace("hc_pre.hc_head", "hc_head")
                key = re.sub(r"(?<!self_attn)\.linear_gate", ".gate_proj", key)
            if name == "bailing_hybrid":
                key = re.sub(r"([02]\.attention)\.dense", r"\1.o_proj", key)
            if "indexer.ssmax_scaling" in key:  # SGLang refuses a factor below zero
                tensor = tensor.abs()
            tensors[key] = tensor.mT if name == "qwen3_vl_moe" and ".experts." in key else tensor
    return folder


def add_draft(folder):
    """A Qwen's MTP layer, from its last layer. Qwen4's release has those experts in stacks."""
    config = json_of(folder / "config.json")
    text, generator = config.get("text_config", config), torch.Generator().manual_seed(0)
    hidden, streams = text["hidden_size"], text.get("hc_count")
    shapes = {"pre_fc_norm_embedding": (hidden,), "pre_fc_norm_hidden": (hidden * (streams or 1),)}
    if streams:
        shapes |= dict.fromkeys(("fc_embedding", "fc_hidden"), (hidden, hidden))
    else:
        shapes |= {"fc": (hidden, 2 * hidden), "norm": (hidden,)}
    with editing(folder) as tensors:
        for key, tensor in list(tensors.items()):
            if found := re.search(r"model\.(layers\.3\.|hyper_connection_mixer\.)(.*)", key):
                shapes[found[1].replace("3", "0") + found[2].removesuffix(".weight")] = tensor.shape
        for name, shape in shapes.items():
            tensors[f"mtp.{name}.weight"] = (torch.randn(shape, generator=generator) * 0.06).bfloat16()
        for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items() if streams else ():
            experts = "mtp.layers.0.mlp.experts"
            matrices = [
                tensors.pop(f"{experts}.{e}.{x}_proj.weight") for e in range(text["num_experts"]) for x in parts
            ]
            tensors[f"{experts}.{stack}"] = torch.cat(matrices).unflatten(0, (text["num_experts"], -1))
    with editing_json(folder / "config.json") as config:
        config.get("text_config", {})["mtp_num_hidden_layers"] = 1
    return folder
