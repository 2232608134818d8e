"""Toys of the frontier models as they are released: their tensor names, types, number formats and config keys.

`make_release` writes one. `judge` is transformers' model of the decoded weights of any folder of these families,
ours or theirs, and shares no code with mlaquant.
"""

import base64
import json
import re
from copy import deepcopy

import torch
from safetensors.torch import save_file
from torch.nn.functional import pad
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM

from tests.helpers import toys
from tests.helpers.kimi_k3 import KimiK3
from tests.helpers.oracles import E2M1, decode_int4, decode_nvfp4
from tests.helpers.toys import DEEPSEEK_MOE, INDEX, MLA, json_of, save_tokenizer, tensors_of

FP8 = {"activation_scheme": "dynamic", "fmt": "e4m3", "quant_method": "fp8", "weight_block_size": [128, 128]}
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "moe_layer_freq": 1}
COMMON = toys.COMMON | {"dtype": "bfloat16"}
V3 = COMMON | DEEPSEEK_MOE | MLA | ROUTING | {"routed_scaling_factor": 2.5, "rms_norm_eps": 1e-5}
INDEXER = {"index_n_heads": 32, "index_head_dim": 32, "index_topk": 24}
YARN = {"type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1, "original_max_position_embeddings": 128}
GLM5 = V3 | INDEXER | {"architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa"}
GLM5 |= {"rope_interleave": True, "indexer_rope_interleave": True, "num_nextn_predict_layers": 1}
KIMI_LINEAR = {key: x for key, x in (COMMON | MLA).items() if key != "num_experts_per_tok"} | {
    "architectures": ["KimiLinearForCausalLM"],
    "model_type": "kimi_linear",
    "linear_attn_config": {
        **{"full_attn_layers": [3], "kda_layers": [1, 2]},
        **{"head_dim": 32, "num_heads": 2, "short_conv_kernel_size": 4},
    },
    **{"num_hidden_layers": 3, "first_k_dense_replace": 1, "q_lora_rank": None, "mla_use_nope": True},
    **{"num_experts": 4, "num_experts_per_token": 2, "num_shared_experts": 1, "moe_intermediate_size": 128},
    **{"num_expert_group": 1, "topk_group": 1, "moe_renormalize": True, "moe_router_activation_func": "sigmoid"},
    **{"moe_layer_freq": 1, "routed_scaling_factor": 2.446, "rms_norm_eps": 1e-5, "num_nextn_predict_layers": 0},
}


def packed_config(packing, kind):
    weights = {"num_bits": 4, "type": kind, "group_size": 32, "strategy": "group", "symmetric": True, "actorder": None}
    rest = [
        "self_attn",
        "shared_experts",
        r"mlp\.(gate|up|gate_up|down)_proj",
        "lm_head",
        "vision_tower",
        "mm_projector",
    ]
    return {
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None}},
        "format": packing,
        "ignore": [f"re:.*{name}.*" for name in rest],
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
    }


def wrapped(model_type, architecture, text, **outer):
    vision = {"vt_hidden_size": 32, "vt_intermediate_size": 64, "vt_num_attention_heads": 2, "vt_num_hidden_layers": 1}
    vision |= {"mm_hidden_size": 32, "qkv_hidden_size": 32, "text_hidden_size": 128, "patch_size": 2}
    vision |= {"hidden_size": 32, "num_attention_heads": 2}
    if model_type == "qwen3_5_moe":
        vision = {"hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "depth": 1, "out_hidden_size": 128}
    outer = {"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": False} | outer
    return outer | {"text_config": text, "vision_config": vision}


RELEASES = {
    "deepseek_v32": V3 | INDEXER | {
        "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32", "num_nextn_predict_layers": 1,
        "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}, "rope_theta": 10000,
        "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
    },
    "deepseek_v4": {key: x for key, x in COMMON.items() if key != "intermediate_size"} | INDEXER | {
        "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "expert_dtype": "fp4",
        "num_hidden_layers": 3, "compress_ratios": [0, 4, 128, 0], "num_hash_layers": 1, "index_topk": 6,
        "hc_mult": 4, "hc_eps": 1e-6, "hc_sinkhorn_iters": 20, "head_dim": 64, "num_key_value_heads": 1,
        "q_lora_rank": 128, "o_groups": 2, "o_lora_rank": 128, "qk_rope_head_dim": 16, "sliding_window": 16,
        "moe_intermediate_size": 128, "n_routed_experts": 4, "n_shared_experts": 1, "swiglu_limit": 0.7,
        "scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "routed_scaling_factor": 1.5,
        "rope_scaling": YARN, "rope_theta": 10000, "compress_rope_theta": 160000, "num_nextn_predict_layers": 1,
        "quantization_config": FP8 | {"scale_fmt": "ue8m0"},
    },
    "kimi_k25": wrapped("kimi_k25", "KimiK25ForConditionalGeneration", V3 | {
        "architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2", "num_nextn_predict_layers": 0,
        "quantization_config": packed_config("pack-quantized", "int"),
    }, auto_map={"AutoConfig": "configuration_kimi_k25.KimiK25Config"}),
    "kimi_linear": KIMI_LINEAR,
    "kimi_k3": wrapped("kimi_k3", "KimiK3ForConditionalGeneration", KIMI_LINEAR | {
        "q_lora_rank": 128, "routed_expert_hidden_size": 64, "num_shared_experts": 2, "mla_use_output_gate": True,
        "attn_res_block_size": 2, "latent_moe_use_norm": True, "topk_method": "noaux_tc",
        "hidden_act": "situ", "activation_situ_beta": 0.7, "activation_situ_linear_beta": 1.3,
        "linear_attn_config": KIMI_LINEAR["linear_attn_config"] | {"use_full_rank_gate": True, "gate_lower_bound": -5},
        "quantization_config": packed_config("mxfp4-pack-quantized", "float"),
    }, auto_map={"AutoConfig": "configuration_kimi_k3.KimiK3Config"}),
    "glm_5": GLM5 | {"quantization_config": FP8},
    "glm_52": GLM5 | {
        "num_hidden_layers": 3, "indexer_types": ["full", "shared", "shared"], "index_topk_freq": 4,
        "index_skip_topk_offset": 1, "index_topk_pattern": None, "mlp_layer_types": ["dense", "sparse", "sparse"],
    },
    "glm_reap": V3 | {
        "architectures": ["Glm4MoeLiteForCausalLM"], "model_type": "glm4_moe_lite", "n_routed_experts": 7,
        "num_nextn_predict_layers": 0,
    },
    "mimo_v2_flash": COMMON | ROUTING | {
        "architectures": ["MiMoV2FlashForCausalLM"], "model_type": "mimo_v2_flash", "num_hidden_layers": 3,
        "hybrid_layer_pattern": [0, 1, 1], "moe_layer_freq": [0, 1, 1], "layernorm_epsilon": 1e-5,
        "num_key_value_heads": 2, "head_dim": 48, "v_head_dim": 32, "partial_rotary_factor": 0.334,
        "swa_num_attention_heads": 4, "swa_num_key_value_heads": 4, "swa_head_dim": 48, "swa_v_head_dim": 32,
        "rope_theta": 5000000, "swa_rope_theta": 10000, "sliding_window": 16, "sliding_window_size": 16,
        "moe_intermediate_size": 128, "n_routed_experts": 4, "n_shared_experts": None, "n_group": 1, "topk_group": 1,
        "routed_scaling_factor": None, "attention_value_scale": 0.707, "add_swa_attention_sink_bias": True,
        "add_full_attention_sink_bias": False,
        "quantization_config": FP8 | {"ignored_layers": [f"model.layers.{i}.self_attn.o_proj" for i in range(3)]},
    },
    "qwen3_5_moe": wrapped("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", {
        **{key: x for key, x in COMMON.items() if key != "intermediate_size"},
        "model_type": "qwen3_5_moe_text", "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2, "attn_output_gate": True, "head_dim": 32, "num_key_value_heads": 2,
        "linear_conv_kernel_dim": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32,
        "linear_num_key_heads": 2, "linear_num_value_heads": 4, "mlp_only_layers": [], "mtp_num_hidden_layers": 1,
        "moe_intermediate_size": 128, "num_experts": 4, "shared_expert_intermediate_size": 128,
        "rope_parameters": {
            "mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "default", "rope_theta": 10000000,
            "partial_rotary_factor": 0.25,
        },
    }),
}  # fmt: skip
IN_TRANSFORMERS = [name for name in RELEASES if name != "kimi_k3"]
RUNNABLE = [*IN_TRANSFORMERS, "kimi_k3"]
FOUR_BIT = {"deepseek_v4": "nvfp4a16", "kimi_k25": "int4", "kimi_k3": "nvfp4a16"}
"""The releases that need a --format, and the one that keeps their codes."""
WITH_TIKTOKEN = ("kimi_k25", "kimi_linear", "kimi_k3")

_TOKENIZER = """
import base64
from pathlib import Path

import tiktoken
from transformers import PreTrainedTokenizer


class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_files_names = {"vocab_file": "tiktoken.model"}
    model_input_names = ["input_ids", "attention_mask"]

    def __init__(self, vocab_file, **options):
        lines = map(str.split, Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        self.model = tiktoken.Encoding("toy", pat_str=r"\\s*\\S+|\\s+", mergeable_ranks=ranks, special_tokens={})
        self.ranks = {token.decode("latin-1"): rank for token, rank in ranks.items()}
        self.tokens = list(self.ranks)
        super().__init__(**options)

    @property
    def vocab_size(self):
        return self.model.n_vocab

    def get_vocab(self):
        return dict(self.ranks)

    def _tokenize(self, text):
        return [self.tokens[rank] for rank in self.model.encode(text)]

    def _convert_token_to_id(self, token):
        return self.ranks[token]

    def _convert_id_to_token(self, index):
        return self.tokens[index] if index < len(self.tokens) else ""

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).encode("latin-1").decode(errors="replace")
"""


def save_tiktoken(folder):
    """Kimi's kind: ranks in tiktoken.model, and a class in the checkpoint's own code. Bytes, and two merges."""
    tokens = [bytes([byte]) for byte in range(256)] + [b"st", b"er"]
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(x).decode()} {i}\n" for i, x in enumerate(tokens))
    )
    (folder / "tokenization_kimi.py").write_text(_TOKENIZER)
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (folder / "tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "TikTokenTokenizer", "auto_map": auto_map})
    )


def transformers_config(config):
    """For the text model alone."""
    fields = deepcopy(config.get("text_config", config))
    fields.pop("quantization_config", None)
    if fields.get("hidden_act") == "situ":  # Kimi K3's toy starts as Kimi Linear
        del fields["hidden_act"]
    if window := fields.get("sliding_window_size"):  # as 5.27 sets it, and 5.17 does not
        fields["sliding_window"] = window + 1
    return AutoConfig.for_model(fields.pop("model_type").replace("kimi_k2", "deepseek_v3"), **fields)


def make_release(folder, name, quantized=True, **sizes):
    """Unless `quantized`, its BF16 form. Quantized weights lie in one shard, and their scales in the other."""
    torch.manual_seed(0)
    config = deepcopy(RELEASES[name])
    (text := config.get("text_config", config)).update(sizes)
    model = AutoModelForCausalLM.from_config(transformers_config(config), dtype=torch.bfloat16)
    for key, tensor in model.state_dict().items():
        if key.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), text["n_routed_experts"]).argsort(1)[:, : tensor.shape[1]])
        elif "norm" in key:
            tensor.uniform_(0.5, 1.5).sub_(int(name == "qwen3_5_moe" and "linear_attn" not in key))
        elif re.search(r"bias|gate\.weight|sinks|base$", key):
            tensor.normal_(0, 0.1 if "sinks" not in key else 1)
    model.save_pretrained(folder)
    tensors = tensors_of(folder)
    if name != "kimi_linear":  # transformers 5.17 saves some of these in BF16
        tensors |= {key: x.float() for key, x in tensors.items() if key.endswith("e_score_correction_bias")}
    for path in list(folder.iterdir()):
        path.unlink()
    tensors = _AS_RELEASED.get(name, _with_draft_layer)(tensors, text)
    if not quantized:
        text.pop("quantization_config", None)
    if declared := text.get("quantization_config"):
        tensors = dict(part for key, x in tensors.items() for part in _quantize(name, declared, key, x))
    else:
        config.pop("expert_dtype", None)
    shards = {key: f"model-0000{1 + ('scale' in key)}-of-00002.safetensors" for key in tensors}
    for shard in set(shards.values()):
        save_file({key: x.contiguous() for key, x in tensors.items() if shards[key] == shard}, folder / shard)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    (folder / "config.json").write_text(json.dumps(config))
    (save_tiktoken if name in WITH_TIKTOKEN else save_tokenizer)(folder)
    return folder


def _random(shapes):
    return {
        f"{name}.weight": (torch.randn(shape) * 0.05 + (len(shape) == 1)).bfloat16() for name, shape in shapes.items()
    }


def _copied(tensors, old, new):
    return {new + key.removeprefix(old): x.clone() for key, x in tensors.items() if key.startswith(old)}


def _with_draft_layer(tensors, config):
    if not config.get("num_nextn_predict_layers"):
        return tensors
    last, hidden = config["num_hidden_layers"], config["hidden_size"]
    draft = f"model.layers.{last}."
    tensors |= _copied(tensors, "model.layers.0.self_attn.", f"{draft}self_attn.")
    tensors |= _copied(tensors, f"model.layers.{last - 1}.", draft)
    own = {"eh_proj": (hidden, 2 * hidden)} | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (hidden,))
    return tensors | _random({draft + name: shape for name, shape in own.items()})


def _v4(tensors, config):
    spelled = {"embed_tokens.": "embed.", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}
    renamed = {}
    for key, tensor in tensors.items():
        key = key.removeprefix("model.")
        for old, new in spelled.items():
            key = key.replace(old, new)
        wide = re.search(r"hc_|attn_sink|\.ape$|gate\.bias", key)
        renamed[key] = tensor.to(torch.float32 if wide else torch.bfloat16) if tensor.is_floating_point() else tensor
    draft = _copied(renamed, "layers.1.", "mtp.0.") | _copied(renamed, "hc_head", "mtp.0.hc_head")
    hidden = config["hidden_size"]
    own = dict.fromkeys(("e_proj", "h_proj"), (hidden, hidden)) | dict.fromkeys(("enorm", "hnorm", "norm"), (hidden,))
    draft = {key: x for key, x in draft.items() if "compressor" not in key and "indexer" not in key}
    return renamed | draft | _random({f"mtp.0.{name}": shape for name, shape in own.items()})


def _kimi_wrapper(tensors, config):
    block = "vision_tower.encoder.blocks.0"
    tower = {f"{block}.wqkv": (96, 32), f"{block}.mlp.fc0": (64, 32), f"{block}.norm0": (32,)}
    tower |= {"vision_tower.patch_embed.proj": (32, 3, 2, 2), "mm_projector.proj.0": (config["hidden_size"], 128)}
    return _copied(tensors, "", "language_model.") | _random(tower)


def _kimi_linear(tensors, _):
    """transformers saves the dense MLP as a sparse block too."""
    dense = re.compile(r"block_sparse_moe(?=\.(gate|up|down)_proj)")
    return {dense.sub("mlp", key): x.float() if key.endswith(("A_log", "dt_bias")) else x for key, x in tensors.items()}


def _k3(tensors, config):
    """From Kimi Linear's tensors, with latent experts, output gates and attention over the residuals."""
    hidden, latent, width = config["hidden_size"], config["routed_expert_hidden_size"], config["moe_intermediate_size"]
    tensors = {key: x for key, x in _kimi_linear(tensors, config).items() if not re.search(r"\.g_[ab]_proj", key)}
    for key in [key for key in tensors if key.endswith("A_log")]:  # as released, with zeros up to a head's size
        tensors[key] = pad(tensors[key].flatten(), (0, config["linear_attn_config"]["head_dim"] - tensors[key].numel()))
    shapes = {"model.output_attn_res_norm": (hidden,), "model.output_attn_res_proj": (1, hidden)}
    for layer in (f"model.layers.{i}." for i in range(config["num_hidden_layers"])):
        shapes[f"{layer}self_attn.g_proj"] = tensors[f"{layer}self_attn.o_proj.weight"].T.shape
        for side in ("mlp", "self_attention"):
            shapes |= {f"{layer}{side}_res_norm": (hidden,), f"{layer}{side}_res_proj": (1, hidden)}
        if f"{layer}block_sparse_moe.gate.weight" in tensors:
            own = {"down_proj": (latent, hidden), "norm": (latent,), "up_proj": (hidden, latent)}
            shapes |= {f"{layer}block_sparse_moe.routed_expert_{name}": shape for name, shape in own.items()}
    for key in (key for key in tensors if ".experts." in key):
        shapes[key.removesuffix(".weight")] = (latent, width) if ".w2." in key else (width, latent)
    return _kimi_wrapper(tensors | _random(shapes), config)


def _mimo(tensors, config):
    hidden, draft = config["hidden_size"], "model.mtp.layers.0."
    tensors |= _copied(tensors, "model.layers.1.self_attn.", f"{draft}self_attn.")
    tensors |= _copied(tensors, "model.layers.0.mlp.", f"{draft}mlp.")
    own = dict.fromkeys(("enorm", "hnorm", "input_layernorm", "pre_mlp_layernorm", "final_layernorm"), (hidden,))
    return tensors | _random({draft + name: x for name, x in (own | {"eh_proj": (hidden, 2 * hidden)}).items()})


def _qwen(tensors, config):
    hidden, decoder = config["hidden_size"], "model.language_model."
    tensors = {re.sub(r"^model\.(language_model\.)?", decoder, key): x for key, x in tensors.items()}
    tensors |= _copied(tensors, f"{decoder}layers.1.", "mtp.layers.0.")
    for experts in (f"{decoder}layers.{i}.mlp.experts" for i in range(config["num_hidden_layers"])):
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{e}.{x}_proj.weight") for e in range(config["num_experts"])])
            for x in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    tower = {"model.visual.blocks.0.attn.qkv": (96, 32), "model.visual.merger.linear_fc2": (hidden, 128)}
    norms = dict.fromkeys(("mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"), (hidden,))
    return tensors | _random(tower | {"mtp.fc": (hidden, 2 * hidden)} | norms)


_AS_RELEASED = {
    "deepseek_v4": _v4,
    "kimi_k25": _kimi_wrapper,
    "kimi_linear": _kimi_linear,
    "kimi_k3": _k3,
    "mimo_v2_flash": _mimo,
    "qwen3_5_moe": _qwen,
}
_IN_FP8 = re.compile(r"(?<!weights)(?<!eh)_proj(_with_mqa)?$|\.wq_[ab]$|\.wk$|attn\.wkv$|\.wo_[ab]$|\.w[123]$")


def _quantize(release, declared, key, tensor):
    module, routed = key.removesuffix(".weight"), ".experts." in key
    if declared.get("format") == "pack-quantized" and routed:
        return [(f"{module}.weight_{part}", x) for part, x in to_int4(tensor).items()]
    if routed and release in FOUR_BIT:
        codes, exponents = to_mxfp4(tensor)
        if release == "kimi_k3":
            return [(f"{module}.weight_packed", codes), (f"{module}.weight_scale", exponents)]
        return [(key, codes.view(torch.int8)), (f"{module}.scale", exponents.view(torch.float8_e8m0fnu))]
    if (
        declared["quant_method"] != "fp8"
        or not _IN_FP8.search(module)
        or (release, module[-6:]) == ("mimo_v2_flash", "o_proj")
    ):
        return [(key, tensor)]
    codes, scales = to_fp8(tensor, powers="scale_fmt" in declared)
    if release == "deepseek_v4":
        return [(key, codes), (f"{module}.scale", scales.to(torch.float8_e8m0fnu))]
    return [(key, codes), (f"{module}.weight_scale_inv", scales)]


def to_fp8(weight, powers=False):
    tops = [[block.float().abs().max() for block in rows.split(128, 1)] for rows in weight.split(128)]
    scales = torch.tensor(tops) / 448
    scales = scales.log2().ceil().exp2() if powers else scales
    return (weight / _by_blocks(scales, weight.shape)).clamp(-448, 448).to(torch.float8_e4m3fn), scales


def to_int4(weight, group=32):
    scales = (weight.float().unflatten(1, (-1, group)).abs().amax(2) / 7.5).bfloat16()
    values = (weight.float() / scales.repeat_interleave(group, 1)).round().clamp(-8, 7).long() + 8
    words = (values.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()
    return {"packed": words, "scale": scales, "shape": torch.tensor(weight.shape, dtype=torch.int32)}


def to_mxfp4(weight):
    exponents = (weight.float().unflatten(1, (-1, 32)).abs().amax(2) / 6).log2().ceil().clamp_min(-127)
    scaled = weight.double() / exponents.double().exp2().repeat_interleave(32, 1)
    nibbles = (scaled.abs()[..., None] - E2M1).abs().argmin(-1) + 8 * (scaled < 0)
    return (nibbles[:, 0::2] + 16 * nibbles[:, 1::2]).byte(), (exponents + 127).byte()


def _by_blocks(scales, shape):
    return scales.double().repeat_interleave(128, 0).repeat_interleave(128, 1)[: shape[0], : shape[1]]


def plain_tensors(folder):
    """Every tensor under its name on disk, with quantized matrices decoded to float64 as `MODULE.weight`."""
    tensors = {key: x for key, x in tensors_of(folder).items() if not re.search(r"\.(input_.*|[kv]_)scale$", key)}
    for key in [key for key in tensors if re.search(r"\.(weight_scale|weight_scale_inv|scale)$", key)]:
        module, scales = key.rpartition(".")[0], tensors.pop(key)
        codes = tensors.pop(f"{module}.weight_packed" if f"{module}.weight_packed" in tensors else f"{module}.weight")
        if scales.dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales = 2 ** (scales.view(torch.uint8).double() - 127)
        if codes.dtype == torch.float8_e4m3fn:
            weight = codes.double() * (_by_blocks(scales, codes.shape) if scales.dim() else scales)
        elif tensors.pop(f"{module}.weight_shape", None) is not None:
            weight = decode_int4(codes, scales)
        elif scales.dtype == torch.float8_e4m3fn:
            direct, inverse = (tensors.pop(f"{module}.weight_{x}", None) for x in ("scale_2", "global_scale"))
            weight = decode_nvfp4(codes, scales, 1 / inverse.double() if direct is None else direct.double())
        else:
            weight = decode_nvfp4(codes.view(torch.uint8), scales.repeat_interleave(2, 1), 1)
        tensors[f"{module}.weight"] = weight
    return tensors


def judge(folder):
    """transformers maps the names itself. Only Kimi's wrapper, towers and draft layers are taken off first."""
    if (config := json_of(folder / "config.json"))["model_type"] == "kimi_k3":
        return KimiK3(config, plain_tensors(folder))
    config = transformers_config(config)
    beside = re.compile(rf"(model\.)?(mtp|visual|vision_tower|mm_projector|layers\.{config.num_hidden_layers})\.")
    tensors = {
        key.removeprefix("language_model."): x for key, x in plain_tensors(folder).items() if not beside.match(key)
    }
    tensors = {key: x.float() if x.is_floating_point() else x for key, x in tensors.items()}
    model, report = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=tensors, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"], report
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = config.rms_norm_eps
    return model.eval().requires_grad_(False)
