"""Kimi K2, which is DeepSeek V3 in other sizes, and K2.5, which wraps it with a vision tower."""

from dataclasses import replace

from mlaquant.models.families.deepseek import AS_V3, V3
from mlaquant.models.names import Naming, under
from mlaquant.models.quirks import Quirks
from mlaquant.models.rewrites import Wrapper

WRAPPED = under("language_model.model.", "language_model.lm_head")
TOWERS = ("vision_tower", "mm_projector")

_TEXT_ONLY = "The vision tower and its projector are gone, so the result takes no images or video."
_KIMI_NOTES = (
    "Kimi's tokenizer is still code in the checkpoint, and still needs --trust-remote-code.",
    "vLLM gives tool calls Kimi's kind of id only under Kimi's model_type. To keep that, serve with "
    """--hf-overrides '{"model_type": "kimi_k2"}'.""",
)
_AS_V3 = replace(AS_V3, notes=_KIMI_NOTES)
_UNWRAPPED = replace(_AS_V3, wrapper=Wrapper("language_model", TOWERS, ("kimi_k2", "deepseek_v3")))

FAMILIES = {
    "kimi_k2": replace(
        V3, title="Kimi K2", has_draft_class=False, build_as="deepseek_v3", rewrites={"deepseek_v3": _AS_V3}
    ),
    "kimi_k25": replace(
        V3,
        title="Kimi K2.5",
        classes=("KimiK25ForConditionalGeneration",),
        towers=TOWERS,
        has_draft_class=False,
        naming=Naming(WRAPPED),
        respellings={
            r"^language_model\.(model\.blocks|layers)\.": "language_model.model.layers.",
            r"^model\.language_model\.": "language_model.model.",
            r"^model\.(?=mm_projector\.)": "",
            r"(?<=^vision_tower\.)encoder\.(?=patch_embed\.)": "",
        },
        build_as="deepseek_v3",
        text_model="deepseek_v3",
        quirks=Quirks(
            vllm_reads_mla_scales=True,
            sglang_naming=Naming(),  # it builds the decoder without its prefix
            transformers_naming=Naming(under("model.language_model.") | {x: f"model.{x}" for x in TOWERS}),
        ),
        rewrites={
            "kimi_k2": replace(_UNWRAPPED, model_type="kimi_k2", removed=(), notes=(_TEXT_ONLY,)),
            "deepseek_v3": replace(_UNWRAPPED, notes=(_TEXT_ONLY, *_KIMI_NOTES)),
        },
    ),
}
