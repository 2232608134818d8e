"""A small random model of any of transformers' MoE types, shrunk from its default config."""

import dataclasses
import re
from pathlib import Path

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

from tests.helpers.toys import save_tokenizer

CLASSES = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES | modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
LAYERS = 4
# By the first pattern that a key fits. The keys of a tower are shrunk alike.
SIZES = {
    r"(unpadded_)?vocab_size(_per_layer_input)?": 320,
    r"hidden_size|d_model|out_hidden_size|embed_dim|output_dim|projection_dim|(text|audio|projector)_hidden_size": 128,
    r"(moe|expert).*(intermediate|ffn_hidden)_size|.*share.*(intermediate_size|dim)": 32,
    r".*intermediate_size.*|.*ffn_(hidden_size|dim)|mlp_dim|moe_(hidden|latent)_size": 96,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|top_k_experts|zero_expert_num": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers|(mamba_)?n_groups|index_kv_heads": 1,
    r"(swa_|linear_)?num_(attention_|value_)?heads|index(er)?_n_heads|(encoder_)?attention_heads": 4,
    r".*num.*key_(value_)?heads": 2,
    r"mamba_(n|num)_heads": 8,
    r".*qk_rope_head_dim|ssm_state_size|mamba_d_state|(mamba_)?chunk_size|hc_lowrank|downsample_hidden_size": 16,
    r"qk_head_dim": None,
    r".*head_dim|mamba_d_head|router_hidden_size": 32,
    r".*_lora_rank": 64,
    r".*sliding_window.*|index_topk|indexer_budget|attention_chunk_size": 16,
    r"depth|encoder_layers|num_layers|num_hidden_layers": 1,
    r"num_(nextn_predict|mtp)_layers": 0,
    r"(bos|eos)_token_id": 0,
    r"pad_token_id": 1,
    r"hc_sinkhorn_iters": 3,
}
_MLA = {"num_key_value_heads": 4}
# What the default configs leave open, or what shrinking them would lose.
_FULL, _SLIDING, _LINEAR, _INDEXED = (f"{x}_attention" for x in ("full", "sliding", "linear", "indexed"))
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_SHARED_INDICES = {"indexer_types": ["full", "shared", "full", "shared"]}
_HYBRID = {"layer_types": [_LINEAR, _FULL, _LINEAR, _FULL]}
_INKLING = {"layer_types": ["hybrid_sliding", "hybrid"] * 2}
_QWEN4 = {"ple_layer_ids": [2], "ngram_vocab_size_base": 50, "split_ngram_parts": 4, "heads_per_ngram": 2}
_QWEN4 |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}


def _mrope(*section):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": list(section)}}


OWN = {
    "bailing_hybrid": _HYBRID,
    "beam": _DENSE_FIRST,
    "cohere2_moe": {"num_shared_experts": 1, "layer_types": [_SLIDING, _FULL] * 2},
    "dbrx": {
        "n_heads": 4,
        "n_layers": 2,
        "attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32},
    },
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [32, 128], "image_size": 64},
    "deepseek_ocr2_text": _DENSE_FIRST,
    "doge": {"is_moe": True, "num_experts": 16},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 128, "adapter_out_dim": 128},
    "dots3_note_text": {
        "head_dim": 48,
        **{f"swa_{key}": 4 for key in ("num_attention_heads", "num_key_value_heads")},
        **{f"swa_{key}": 32 for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
        "swa_head_dim": 48,
    },
    "dots3_note_vision_encoder": {"pyramid_num_routed": [4], "adapter_in_dim": 128, "adapter_out_dim": 128},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [32, 32]} | _mrope(6, 6, 4),
    "gemma4_text": {
        **{"enable_moe_block": True, "attention_k_eq_v": True, "global_head_dim": 64, "num_kv_shared_layers": 2},
        **{"layer_types": [_SLIDING, _FULL] * 2, "hidden_size_per_layer_input": 16, "final_logit_softcapping": 3.0},
    },
    "glm4v_moe_text": _mrope(2, 3, 3),
    "glm5_next_text": _DENSE_FIRST
    | {"qk_rope_head_dim": 0, "index_kpool": 4, "layer_types": [_LINEAR, _INDEXED, _INDEXED, _LINEAR]}
    | {"indexer_types": ["full", "full", "shared", "full"]},
    "granitemoehybrid": _HYBRID,
    "hy_v4": _SHARED_INDICES,
    "hy_v4_vl_text": _SHARED_INDICES | _mrope(2, 3, 3),
    "inkling2_loop_text": _INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 3}
    | {"n_layers_per_attn_res_block": 1},
    "inkling2_text": _INKLING | {"n_layers_per_attn_res_block": 2},
    "inkling_text": _INKLING | _DENSE_FIRST | {"logits_mup_width_multiplier": 2.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {
        **{"layer_types": [_SLIDING, _INDEXED, _INDEXED, _INDEXED], "index_layers": [1, 3], "mlp_only_layers": [0]},
        **{"index_num_heads": 2, "index_pool_size": 24, "index_compression": 4},
        **{"index_num_local_tokens": 4, "index_num_sink_tokens": 2},
    },
    "lfm2_moe": {"layer_types": ["conv", _FULL] * 2},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "llama4_vision_model": {"projector_input_dim": 128, "projector_output_dim": 128, "vision_output_dim": 128},
    "longcat_flash": {"head_dim": 16, "num_layers": 2},
    "minimax_m3_vl_text": _DENSE_FIRST
    | {"layer_types": [_FULL, _INDEXED] * 2, "rotary_dim": 16, "index_block_size": 8, "index_topk_blocks": 2}
    | {"index_n_heads": 2},
    "mistral3": {"text_config": "mistral4", "tie_word_embeddings": True},
    "mistral_large4_text": _SHARED_INDICES | {"kv_source_layers": [0, 0, 0, 3]},
    "muse_spark_audio": {"num_hidden_layers": 4, "hidden_sizes": [32] * 4, "depths": [1] * 4},
    "nemotron3_5_transcribe_word_timestamp": {"blank_token_id": 1, "num_key_value_heads": 4},
    "nemotron_h": {"layers_block_type": [_LINEAR, "moe", _FULL, "mlp", "moe"]},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen3_omni_moe_text": {"sliding_window": None},  # transformers' cache would slide, and its mask not
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "step3p5": _DENSE_FIRST,
    "unlimited_ocr_sam_vision_model": {"downsample_channels": [32, 128], "image_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}


def moe_types():
    """The types of causal language model whose config counts experts. One stands for its text-only twin."""
    folder = Path(transformers.__file__).parent / "models"
    counted = re.compile(r"num_\w*experts|n_routed_experts")
    modules = {path.parent.name for path in folder.glob("*/configuration_*.py") if counted.search(path.read_text())}
    types = [x for x in CLASSES if model_type_to_module_name(x) in modules and "Diffusion" not in CLASSES[x]]
    return sorted(x for x in types if not (x.endswith("_text") and x.removesuffix("_text") in types))


def _fields(config_class, sizes, text):
    fields = {}
    for field in dataclasses.fields(config_class):
        if field.name in config_class.sub_configs or isinstance(field.default, bool):
            continue
        pattern = next((x for x in SIZES if re.fullmatch(x, field.name)), None)
        if pattern and (field.default is not None or text):
            fields[field.name] = SIZES[pattern]
    if text:
        fields |= {key: LAYERS for key in ("num_hidden_layers", "num_layers") if key in fields}
        fields |= _MLA if "kv_lora_rank" in fields else {}
    return {key: sizes.get(key, value) if text else value for key, value in fields.items() if value is not None}


def shrunk_config(model_type, **sizes):
    """`sizes` replace those of the language model's keys that it has."""
    return _shrunk(CONFIG_MAPPING[model_type], sizes)


def _shrunk(config_class, sizes):
    own = dict(OWN.get(config_class.model_type, {}))
    fields = _fields(config_class, sizes, text=_is_text(config_class))
    for key, inner in config_class.sub_configs.items():
        if isinstance(own.get(key), str):
            fields[key] = _shrunk(CONFIG_MAPPING[own.pop(key)], sizes).to_dict()
        elif key not in own:
            inner = type(getattr(config_class(), key)) if inner is transformers.AutoConfig else inner
            if inner is not type(None):
                fields[key] = _shrunk(inner, sizes).to_dict()
    return config_class(**fields | own | {key: x for key, x in sizes.items() if key in own})


def _is_text(config_class):
    names = {field.name for field in dataclasses.fields(config_class)}
    return "vocab_size" in names and "text_config" not in names


def model_class(model_type):
    return getattr(transformers, CLASSES[model_type])


def make_shrunk(folder, model_type, **sizes):
    """Every tensor is random, so that none can be misread unseen."""
    torch.manual_seed(0)
    model = model_class(model_type)._from_config(shrunk_config(model_type, **sizes), dtype=torch.bfloat16)
    for name, tensor in model.named_parameters():
        if tensor.dim() > 1 and "A_log" not in name:
            tensor.data.normal_(0, 0.06)
        else:
            tensor.data.add_(torch.randn(tensor.shape) * 0.1)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return folder
