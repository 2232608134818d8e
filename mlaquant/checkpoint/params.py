"""Mistral's params.json. The servers build Mistral Large 4 from it, and never from config.json."""

from pathlib import Path

from mlaquant.checkpoint.files import CONFIG, PARAMS, read_json
from mlaquant.models import Architecture
from mlaquant.models.config import Config
from mlaquant.models.derived.family import Derived
from mlaquant.utils.errors import InputError

# From the keys of params.json to those of transformers.
_ALIKE = "vocab_size max_position_embeddings kv_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim"
_TEXT = {key: key for key in _ALIKE.split()} | {
    "dim": "hidden_size",
    "head_dim": "qk_head_dim",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "norm_eps": "rms_norm_eps",
    "softmax_tanh_gating": "final_logit_softcapping",
}
_MOE = {
    "num_experts": "n_routed_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_groups": "n_group",
    "num_expert_groups_per_tok": "topk_group",
    "expert_hidden_dim": "moe_intermediate_size",
    "first_k_dense_replace": "first_k_dense_replace",
    "routed_scale": "routed_scaling_factor",
}
_DSA = {"topk": "index_topk", "n_heads": "index_n_heads", "head_dim": "index_head_dim"}
_YARN = {key: key for key in ("factor", "original_max_position_embeddings")}
_YARN |= {"beta": "beta_fast", "alpha": "beta_slow"}
_TOWER = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_channels image_size patch_size"
_TEKKEN = {"image_break_token_id": 12, "image_end_token_id": 13}


def with_params(configs: dict[str, Config], model: Architecture, source: Path) -> dict[str, Config]:
    """An output's configs, and params.json if its family needs one. Only the source's own tells of a draft."""
    if not (isinstance(family := model.family, Derived) and family.quirks.consolidated):
        return configs
    params = read_json(source / PARAMS) if (source / PARAMS).is_file() else _from_config(family)
    if not isinstance(params.get("moe"), dict):
        raise InputError(f"{source / PARAMS} has no 'moe', so it is not this model's. Restore it, or remove it.")
    params = {key: value for key, value in params.items() if key not in ("quantization", "quantization_config")}
    params["moe"] |= {"num_experts": model.experts}
    params.setdefault("dtype", configs[CONFIG].get("dtype", "bfloat16"))  # vLLM would go by the scales' type too
    if quantization := configs[CONFIG].get("quantization_config"):
        params["quantization_config"] = quantization
    return {PARAMS: params} | configs


def _from_config(family: Derived) -> Config:
    """For a model that transformers saved. The constants are what its code does whatever the config says."""
    from transformers import CONFIG_MAPPING

    whole, text = CONFIG_MAPPING[family.config["model_type"]].from_dict(dict(family.config)), family.settings
    rope, tower = text["rope_parameters"], whole.vision_config
    if missing := [key for key in _YARN.values() if key not in rope]:
        raise InputError(f"{CONFIG} has no {missing[0]!r} for YaRN, so no {PARAMS} can be made. Put one beside it.")
    return {key: text[name] for key, name in _TEXT.items()} | {
        "q_lora_rank": None,
        "tied_embeddings": whole.tie_word_embeddings,
        "ssmax_scaling": True,
        "lerope": True,
        "rope_theta": rope["rope_theta"],
        "yarn": {key: rope[name] for key, name in _YARN.items()} | {"apply_scale": rope.get("attention_factor") != 1},
        "nope": ",".join("rope" if x else "nope" for x in text["no_rope_layers"]),
        "kv_sharing": {"source_layers_str": ",".join(map(str, text["kv_source_layers"]))},
        "moe": {key: text[name] for key, name in _MOE.items()} | {"route_every_n": 1},
        "dsa": {key: text[name] for key, name in _DSA.items()}
        | {"sharing": ",".join(text["indexer_types"]), "match_nope": True, "ssmax_scaling": True, "norm_eps": 1e-6},
        "vision_encoder": {key: getattr(tower, key) for key in _TOWER.split()}
        | _TEKKEN
        | {
            "image_token_id": whole.image_token_index,
            "max_image_size": tower.image_size,
            "rope_theta": tower.rope_parameters["rope_theta"],
            "spatial_merge_size": whole.spatial_merge_size,
            "adapter_bias": whole.multimodal_projector_bias,
            "mm_projector_id": "patch_merge",
            "add_pre_mm_projector_layer_norm": True,
        },
    }
