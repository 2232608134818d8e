"""DeepSeek V4: compressed attention, several residual streams, and first layers that route by token id.

V4.1 adds n-gram tables (Engram), layers that share their compressed cache, and a DSpark draft.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from mlaquant.models.architecture import Architecture
from mlaquant.models.attention import indexer_queries
from mlaquant.models.config import Config
from mlaquant.models.families.deepseek import deepseek_parsers
from mlaquant.models.family import Family, StaleKey, layer_kinds
from mlaquant.models.linears import Linear, Role, mlp_linears
from mlaquant.models.names import EMBEDDING, NUMBERED, Naming, under
from mlaquant.models.quirks import QuantizedModules, Quirks
from mlaquant.models.shapes import Shapes, prefixed
from mlaquant.utils.engine_names import ENGINES, ON_SGLANG, SERVERS, SGLANG, VLLM
from mlaquant.utils.faults import Fault, launch_with

_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_HASH_TABLE = "mlp.gate.tid2eid"
_TABLE_GROUP = 32


class Compressed(Family):
    """What V4 and V4.1 share."""

    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        config, hidden = model.config, model.hidden
        head_dim, q_lora_rank, groups = map(config.number, ("head_dim", "q_lora_rank", "o_groups"))
        width, o_rank = model.heads * head_dim, groups * config.number("o_lora_rank")
        shapes: Shapes = {"q_a_norm": (q_lora_rank,), "kv_norm": (head_dim,), "kv_proj": (head_dim, hidden)}
        shapes |= {"q_a_proj": (q_lora_rank, hidden), "q_b_proj": (width, q_lora_rank)}
        shapes |= {"o_a_proj": (o_rank, width // groups if groups else 0), "o_b_proj": (hidden, o_rank)}
        return prefixed("self_attn.", shapes)

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        config, mixer = model.config, _mixer(model, (2 + model.streams) * model.streams)
        shapes = {"self_attn.sinks": (model.heads,)} | prefixed("attn_hc.", mixer) | prefixed("ffn_hc.", mixer)
        if layer < config.number("num_hash_layers"):
            shapes[_HASH_TABLE] = (config.number("vocab_size"), model.experts_per_token)
        return shapes

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        if not quantized.modelopt or set(quantized.four_bit) != {Role.EXPERT} or quantized.has_plain_experts:
            effect = "its V4 class needs the release's FP8 config, which holds only every layer's experts in NVFP4"
            fix = "quantize to NVFP4 with --scope experts and the default layout"
            yield Fault("family-class", "quant_method", effect, fix, SERVERS)
            return
        if not quantized.static_inputs:
            advice = "launch with {}; for V4, other backends need the input scales of --format nvfp4"
            yield launch_with("family-class", "moe_quant_algo", advice, VLLM, "--moe-backend marlin")
        if not quantized.fp8:
            advice = "set {}, or quantize with --rest fp8: by default it needs wo_a in FP8"
            yield launch_with("family-class", "ignored_layers", advice, SGLANG, variable="SGLANG_OPT_FP8_WO_A_GEMM=0")


class DeepseekV4(Compressed):
    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        config, hidden, shapes = model.config, model.hidden, Shapes()
        head_dim, ratio = config.number("head_dim"), config.entry("compress_ratios", layer)
        if ratio == 4:  # its windows overlap, which takes twice the rows, and it has an indexer
            index_dim = config.number("index_head_dim")
            shapes |= _compressor("", 2 * head_dim, head_dim, hidden)
            shapes |= _compressor("indexer.", 2 * index_dim, index_dim, hidden)
            shapes |= indexer_queries(model, "q_b_proj", "scorer.weights_proj")
        elif ratio:
            shapes |= _compressor("", head_dim, head_dim, hidden)
        return super().attention_modules(model, layer) | prefixed("self_attn.compressor.", shapes)

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        shapes, ratio = super().layer_parameters(model, layer), model.config.count("compress_ratios", layer)
        for name, shape in self.attention_modules(model, layer).items():
            if name.endswith(("compressor.kv_proj", "indexer.kv_proj")):
                shapes[name.replace("kv_proj", "position_bias")] = (ratio, shape[0])
        return shapes

    def outer_parameters(self, model: Architecture) -> Shapes:
        return prefixed("model.hc_head.hc_", _mixer(model, model.streams))

    def mtp_modules(self, model: Architecture, index: int) -> Shapes:
        hidden = model.hidden
        return {"e_proj": (hidden, hidden), "h_proj": (hidden, hidden), "enorm": (hidden,), "hnorm": (hidden,)}

    def _from_transformers(self, saved: Config) -> Config:
        """SGLang reads the config with V3's class, which knows none of transformers' keys for V4."""
        if any(_RATIOS[kind] != rate for kind, rate in saved.get("compress_rates", {}).items()):
            return {}
        main, compress = saved["rope_parameters"]["main"], saved["rope_parameters"]["compress"]
        scaling = {key: x for key, x in compress.items() if key not in ("rope_theta", "partial_rotary_factor")}
        return {
            "compress_ratios": [_RATIOS[x] for x in saved["layer_types"]] + [0] * saved["num_nextn_predict_layers"],
            **dict.fromkeys(("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters")),
            "num_hash_layers": saved["mlp_layer_types"].count("hash_moe"),
            "qk_rope_head_dim": int(saved["head_dim"] * saved["partial_rotary_factor"]),
            "partial_rotary_factor": None,
            "rope_theta": main["rope_theta"],
            "compress_rope_theta": compress["rope_theta"],
            "rope_scaling": None if scaling["rope_type"] == "default" else scaling,
            "topk_method": saved.get("topk_method", "noaux_tc"),
        }

    def per_layer_keys(self, model: Architecture, layers: Sequence[Shapes]) -> dict[str, list[object]]:
        kinds = {ratio: kind for kind, ratio in _RATIOS.items()}
        keys = super().per_layer_keys(model, layers)
        keys["layer_types"] = [kinds.get(_ratio(layer)) for layer in layers]
        return keys | {"mlp_layer_types": layer_kinds(layers, _HASH_TABLE, "hash_moe", "moe")}

    def stale_keys(self, model: Architecture, layers: Sequence[Shapes]) -> Iterator[StaleKey]:
        ratios, of_mtp = list(map(_ratio, layers)), [0] * max(model.mtp_layers, 1)
        if len(listed := model.config.listed("compress_ratios")) > len(ratios + of_mtp):
            yield "compress_ratios", ratios + of_mtp, () if listed[: len(ratios)] == ratios else ENGINES
            yield "num_hash_layers", sum(_HASH_TABLE in layer for layer in layers), ENGINES


class DeepseekV41(Compressed):
    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        config = model.config
        head_dim, index_dim = config.number("head_dim"), config.number("index_head_dim")
        shapes = indexer_queries(model) if layer in config.listed("index_source_layer_ids") else {}
        if layer in config.listed("kv_source_layer_ids"):
            shapes |= {"indexer.k_proj": (index_dim, head_dim), "indexer.k_norm": (index_dim,)} if shapes else {}
            shapes |= _compressor("compressor.", head_dim, head_dim, model.hidden)
            if config.entry("compress_ratios", layer) == 1:
                del shapes["compressor.gate_proj"]
        return super().attention_modules(model, layer) | prefixed("self_attn.", shapes)

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        config, shapes = model.config, super().layer_parameters(model, layer)
        if layer in (layers := config.listed("engram_layer_ids")):
            rows, width = config.count("engram_num_embeddings", layers.index(layer)), config.number("engram_head_dim")
            lookups = (config.number("engram_max_ngram_size") - 1) * config.number("engram_n_heads")
            shapes |= {"engram.embed.codes": (rows, width), "engram.embed.exponents": (rows, width // _TABLE_GROUP)}
            shapes |= dict.fromkeys(("engram.q_weight", "engram.k_weight"), (model.streams, model.hidden))
            shapes["engram.wkv.weight"] = ((model.streams + 1) * model.hidden, lookups * width)
        return shapes

    def mtp_modules(self, model: Architecture, index: int) -> Shapes:
        """The draft's large ones."""
        inputs = len(model.config.listed("dspark_target_layer_ids")) * model.hidden
        markov = model.config.number("vocab_size"), model.config.number("dspark_markov_rank")
        last: Shapes = {f"markov_head.{x}": markov for x in ("embed", "head") if index + 1 == model.mtp_layers}
        return last if index else last | {"main_proj": (model.hidden, inputs)}

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        yield from super().quantization_faults(quantized)
        advice = "launch with {}: by default it keeps the n-gram tables on the GPUs"
        yield launch_with("family-class", "engram", advice, SGLANG, """--engram-config '{"placement": "cpu"}'""")


def _compressor(prefix: str, rows: int, head_dim: int, hidden: int) -> Shapes:
    return prefixed(prefix, {"kv_proj": (rows, hidden), "gate_proj": (rows, hidden), "kv_norm": (head_dim,)})


def _mixer(model: Architecture, rows: int) -> Shapes:
    """The parameters of a hyper-connection, which mixes the residual streams."""
    return {"fn": (rows, model.streams * model.hidden), "base": (rows,), "scale": (3,)}


def _ratio(layer: Shapes) -> int:
    """By how much a layer with these tensors compresses its KV cache."""
    return (layer.get("self_attn.compressor.position_bias") or (0,))[0]


_COMPRESSOR = {"kv_proj": "wkv", "gate_proj": "wgate", "kv_norm": "norm", "position_bias": "ape"}
_ATTENTION = {
    **{f"{x}_proj": f"w{x}" for x in ("q_a", "q_b", "kv", "o_a", "o_b")},
    "q_a_norm": "q_norm",
    "sinks": "attn_sink",
    **{f"compressor.{x}": f"compressor.{disk}" for x, disk in _COMPRESSOR.items()},
    **{f"compressor.indexer.{x}": f"indexer.compressor.{disk}" for x, disk in _COMPRESSOR.items()},
    "compressor.indexer.q_b_proj": "indexer.wq_b",
    "compressor.indexer.scorer.weights_proj": "indexer.weights_proj",
}
_MIXER = ("fn", "base", "scale")
_NAMING = Naming(
    under("", "head") | {EMBEDDING: "embed"} | {f"model.hc_head.hc_{x}": f"hc_head_{x}" for x in _MIXER},
    {"self_attn": "attn", "mlp": "ffn", "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}
    | {"mlp.gate.e_score_correction_bias": "ffn.gate.bias"}
    | {f"self_attn.{x}": f"attn.{disk}" for x, disk in _ATTENTION.items()}
    | {f"mlp.shared_experts.{x}": f"ffn.shared_experts.{disk}" for x, disk in NUMBERED.items()}
    | {f"{side}_hc.{x}": f"hc_{side}_{x}" for side in ("attn", "ffn") for x in _MIXER},
    NUMBERED,
)
_LATENTS = Linear(Role.ATTENTION, None, "input_layernorm", ("fused_wqa_wkv", "wqkv_a"))
_LINEARS = mlp_linears("mlp.shared_experts.", Role.SHARED) | {
    "self_attn.q_a_proj": _LATENTS,
    "self_attn.kv_proj": _LATENTS,
    "self_attn.q_b_proj": Linear(Role.ATTENTION, "outputs", "self_attn.q_a_norm"),
    "self_attn.o_b_proj": Linear(Role.ATTENTION, "inputs"),
}
_EAGLE = "EAGLE --speculative-num-steps 3 --speculative-eagle-topk 1 --speculative-num-draft-tokens 4"

V4 = DeepseekV4(
    "DeepSeek V4",
    _LINEARS,
    classes=("DeepseekV4ForCausalLM",),
    fixed=("self_attn", "attn_hc", "ffn_hc", "model.hc_head"),
    sinks=True,
    routes_by_token=True,
    naming=_NAMING,
    respellings={r"\.attn\.norm\.": ".attn.kv_norm."},
    mtp_names={"": "mtp.{}"},
    draft_names={"{}.shared_head.norm": "mtp.0.norm"} | {f"model.hc_head.hc_{x}": f"mtp.0.hc_head_{x}" for x in _MIXER},
    mtp_kinds={"layer_types": "sliding_attention", "mlp_layer_types": "moe"},
    streams_key="hc_mult",
    routing={"scoring_func": "sqrtsoftplus"},
    parsers=deepseek_parsers("v4", "v4"),
    quirks=Quirks(
        fuses_attention=True,
        experts_beside_fp8=True,
        expert_dtype="fp4",
        own_kv_cache=True,
        llama_cpp_converts=False,
        need_release_keys=ON_SGLANG,
        sglang_speculation=_EAGLE,
        # It calls the blocks `self_attn` and `mlp`, as in every family.
        sglang_naming=Naming(local={f"self_attn.{x}": f"self_attn.{disk}" for x, disk in _ATTENTION.items()}),
        sglang_takes_disk_names=True,
    ),
    why_no_rewrite="it has compressed attention in place of MLA, several residual streams and other tensors",
)
_V41_LOCAL = {common: disk for common, disk in V4.naming.local.items() if "indexer" not in common} | {
    "self_attn.indexer.k_proj": "attn.indexer.wk",
    # A table has 100 GB, and engines take it only in FP8. Under these names it is no matrix, and is copied in pieces.
    "engram.embed.codes": "engram.embed.weight",
    "engram.embed.exponents": "engram.embed.scale",
}
_V41 = replace(
    DeepseekV41(**vars(V4)),
    title="DeepSeek V4.1",
    classes=("DeepseekV41ForCausalLM",),
    fixed=(*V4.fixed, "engram", "image_start", "image_end", "image_newline"),
    towers=("vision", "aligner"),
    naming=replace(V4.naming, local=_V41_LOCAL),
    respellings={},
    draft_count_key="dspark_n_routed_experts",
    runs=False,
    parsers=deepseek_parsers("v41", "v41"),
    quirks=replace(V4.quirks, fp8_block=32, in_sglang_kt=False),
)
FAMILIES = {"deepseek_v4": V4, "deepseek_v41": _V41}
