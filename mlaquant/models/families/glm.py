"""GLM-4.5 to 4.7, which have GQA, and GLM-4.7-Flash and GLM-5, which are DeepSeek V3 and V3.2 in other sizes."""

from dataclasses import replace

from mlaquant.models.families.deepseek import AS_V3, EVERY_LAYER, GLM_PARSERS, RELATIVE, V3
from mlaquant.models.family import Family
from mlaquant.models.linears import GQA, MLPS
from mlaquant.models.quirks import Quirks

_FLASH_DEFAULTS = EVERY_LAYER | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0}

FAMILIES = {
    "glm4_moe": Family(
        "GLM-4.5 to 4.7",
        GQA | MLPS,
        classes=("Glm4MoeForCausalLM",),
        has_draft_class=True,
        parsers=GLM_PARSERS,
        quirks=Quirks(vllm_takes_draft_kv_scales=False, vllm_draft_reads_head=True),
    ),
    "glm4_moe_lite": replace(
        V3,
        title="GLM-4.7-Flash",
        own_sglang_class=True,
        quirks=Quirks(sglang_maps_gate_up=True, in_sglang_kt=False),
        rewrites={"deepseek_v3": replace(AS_V3, defaults=_FLASH_DEFAULTS, keeps_defaults=True)},
    ),
    "glm_moe_dsa": replace(
        RELATIVE,
        title="GLM-5",
        mtp_has_head=False,
        routing={**V3.routing, "indexer_rope_interleave": True},
        why_no_rewrite="transformers rotates GLM-5's indexer by another RoPE than V3.2's, and vLLM keeps its router in "
        "FP32 only under its own model_type",
    ),
}
