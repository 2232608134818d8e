"""DeepSeek V4.1: V4 with n-gram tables (Engram), layers that share their compressed cache, and a DSpark draft."""

from collections.abc import Iterator
from dataclasses import replace

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import LenientConfig
from mlaquant.models.families.deepseek import DEEPSEEK_TOKENIZER
from mlaquant.models.families.deepseek_v4 import V4, Compressed
from mlaquant.models.parsers import Parser
from mlaquant.models.quirks import QuantizedModules
from mlaquant.models.shapes import Shapes, prefixed
from mlaquant.utils.engine_names import SGLANG
from mlaquant.utils.faults import Fault, launch_with

_TABLE_GROUP = 32


class DeepseekV41(Compressed):
    def attention_modules(self, model: Architecture, layer: int) -> Shapes:
        config, shapes = model.config, Shapes()
        head_dim, index_heads, index_dim = map(config.number, ("head_dim", "index_n_heads", "index_head_dim"))
        if layer in _listed(config, "index_source_layer_ids"):
            shapes["indexer.wq_b"] = (index_heads * index_dim, config.number("q_lora_rank"))
            shapes["indexer.weights_proj"] = (index_heads, model.hidden)
        if layer in _listed(config, "kv_source_layer_ids"):
            shapes |= {"indexer.k_proj": (index_dim, head_dim), "indexer.k_norm": (index_dim,)} if shapes else {}
            shapes |= {"compressor.kv_proj": (head_dim, model.hidden), "compressor.kv_norm": (head_dim,)}
            if config.entry("compress_ratios", layer) != 1:
                shapes["compressor.gate_proj"] = (head_dim, model.hidden)
        return super().attention_modules(model, layer) | prefixed("self_attn.", shapes)

    def layer_parameters(self, model: Architecture, layer: int) -> Shapes:
        config, layers = model.config, _listed(model.config, "engram_layer_ids")
        shapes = super().layer_parameters(model, layer)
        if layer in layers:
            rows, width = config.entry("engram_num_embeddings", layers.index(layer)), config.number("engram_head_dim")
            rows = rows if type(rows) is int else 0
            lookups = (config.number("engram_max_ngram_size") - 1) * config.number("engram_n_heads")
            shapes |= {"engram.embed.codes": (rows, width), "engram.embed.exponents": (rows, width // _TABLE_GROUP)}
            shapes |= dict.fromkeys(("engram.q_weight", "engram.k_weight"), (model.streams, model.hidden))
            shapes["engram.wkv.weight"] = ((model.streams + 1) * model.hidden, lookups * width)
        return shapes

    def mtp_modules(self, model: Architecture, index: int) -> Shapes:
        """The draft's large ones."""
        hidden, targets = model.hidden, len(_listed(model.config, "dspark_target_layer_ids"))
        markov = model.config.number("vocab_size"), model.config.number("dspark_markov_rank")
        last: Shapes = (
            {"markov_head.embed": markov, "markov_head.head": markov} if index + 1 == model.mtp_layers else {}
        )
        return last if index else last | {"main_proj": (hidden, targets * hidden)}

    def quantization_faults(self, quantized: QuantizedModules) -> Iterator[Fault]:
        yield from super().quantization_faults(quantized)
        advice = "launch with {}: by default it keeps the n-gram tables on the GPUs"
        yield launch_with("family-class", "engram", advice, SGLANG, """--engram-config '{"placement": "cpu"}'""")


def _listed(config: LenientConfig, key: str) -> list[object]:
    return found if isinstance(found := config.get(key), list) else []


_LOCAL = {common: disk for common, disk in V4.naming.local.items() if "indexer" not in common} | {
    "self_attn.indexer.k_proj": "attn.indexer.wk",
    # A table has 100 GB, and engines take it only in FP8. Under these names it is no matrix, and is copied in pieces.
    "engram.embed.codes": "engram.embed.weight",
    "engram.embed.exponents": "engram.embed.scale",
}

FAMILIES = {
    "deepseek_v41": replace(
        DeepseekV41(**vars(V4)),
        title="DeepSeek V4.1",
        classes=("DeepseekV41ForCausalLM",),
        fixed=(*V4.fixed, "engram", "image_start", "image_end", "image_newline"),
        towers=("vision", "aligner"),
        naming=replace(V4.naming, local=_LOCAL),
        respellings={},
        draft_count_key="dspark_n_routed_experts",
        runs=False,
        tool_parsers=(Parser(DEEPSEEK_TOKENIZER, "deepseek_v41", "deepseekv41"),),
        reasoning_parsers=(Parser(DEEPSEEK_TOKENIZER, "deepseek_v41", "deepseek-v41"),),
        quirks=replace(V4.quirks, fp8_block=32, in_sglang_kt=False),
    )
}
