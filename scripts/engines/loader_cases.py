"""What the loaders are given: the derived families that are known by name, in each format and mix.

They also get the built-in families' caches, drafts and stacks, which the suite has only for a few.
"""

from engines.cases import FP8_CACHE, Case

from tests.helpers.named import KEYS, WITH_MLA

_NVFP4, _INT4, _ALL, _FP8_TABLE = {"format": "nvfp4a16"}, {"format": "int4"}, {"scope": "all"}, {"ngram_dtype": "fp8"}
_OUTPUTS = {"nvfp4": _NVFP4, "nvfp4-ct": _NVFP4 | {"layout": "compressed-tensors"}, "int4": _INT4}
_OUTPUTS |= {f"{name}-all": options | _ALL for name, options in _OUTPUTS.items()}
_FIRST = "model.layers.1*.experts"
_MIXES = {
    "mix": {"format": "int8", "layer_format": {_FIRST: "nvfp4a16"}},
    "mix-int8-all": {"format": "int8", "layer_format": {"model.layers.[13].*": "nvfp4a16"}} | _ALL,
    "mix-nvfp4-all": _NVFP4 | {"layer_format": {"model.layers.[13].*": "int8"}} | _ALL,
}
"""Between them, every part is in each format that a budget chooses from, beside the other."""
_APART = {x: {"model.layers.0.self_attn.*" if x == "longcat_flash" else "model.layers.2.*": "nvfp4a16"} for x in KEYS}
"""A config names the modules that have its first format. With these apart, it names the odd layers' too."""
_OTHERS = {
    "w4a4": {"format": "nvfp4"},
    "w4a4-all": {"format": "nvfp4"} | _ALL,
    **{f"{x}-excluded": _OUTPUTS[x] | {"exclude": [_FIRST]} for x in ("nvfp4", "int4")},
    **dict.fromkeys(("fp8-rest", "fp8-source"), _INT4 | {"rest": "fp8"}),
    "fp8-experts": _INT4 | {"layer_format": {_FIRST: "fp8"}},
}
_CACHES = {f"{x}-fp8-cache": _OUTPUTS[x] | FP8_CACHE for x in ("nvfp4", "nvfp4-ct", "int4")}
_PLAIN_ATTENTION = ("gemma4", "llama4", "minimax_m2", "mixtral", "nemotron_h", "qwen3_next", "qwen3_vl_moe")
"""They have the engines' common grouped-query attention. No loader shows whether other kernels take an FP8 cache."""
_WITH_CACHE_SCALES = ("glm4_moe", "granitemoe", "mimo_v2_flash", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text")
"""The built-in families without MLA."""
_HUMMING = {"int3": {"format": "int3"}, "int5-all": {"format": "int5"} | _ALL}
_NO_HUMMING = ("llama4",)
"""That kernel cannot weight an expert's input, which no loader would show."""
TEXT_ONLY = ("qwen3_5_moe_text", "kimi_k3_text")
"""Built-in families without their towers, for which the engines have other classes."""
_STACKED = ("granitemoe", "qwen3_5_moe", "qwen3_5_moe_text")
"""Built-in families whose loaders may meet an unquantized layer's stacks before the quantized experts."""
_WITH_DRAFTS = {"qwen3_next": "vllm", "qwen4_exp": None, "qwen4_moe": None}
"""With the one engine that speculates, if the other does not."""
_DRAFTS = {"nvfp4-draft": _NVFP4, "int4-draft": _INT4, "int4-quantized-draft": _INT4 | {"quantize_mtp": True}}
_BUILT_IN_DRAFTS = ("deepseek_v32", "glm4_moe", "glm4_moe_lite", "glm_5", "mimo_v2_flash", "qwen3_5_moe")
"""The suite has V3's. Neither engine builds V4's on a CPU."""
_WHOLE_DRAFTS = {"nvfp4-draft": _NVFP4, "int4-all-quantized-draft": _INT4 | _ALL | {"quantize_mtp": True}}
_SERVED = {
    "vllm": ("mixtral", "minimax_m2", "axk1", "mistral4"),
    "sglang": ("mixtral", "mistral4"),
}
"""The others need an image processor, or kernels that the CPU builds lack."""


def _mixes(family: str) -> dict[str, dict]:
    mixes = _MIXES | {"mix-odd-all": _MIXES["mix-int8-all"] | {"layer_format": _APART[family]}}
    return {name: x | {"exclude": ["*kv_b_proj"] * (family in WITH_MLA)} for name, x in mixes.items()}


def _served(family: str) -> dict[str, dict]:
    names = ["nvfp4", "int4", "mix-int8-all", *["nvfp4-fp8-cache", "int4-fp8-cache"] * (family in _PLAIN_ATTENTION)]
    return {name: (_OUTPUTS | _mixes(family) | _CACHES)[name] for name in names}


_CASES = [
    *(Case(f"{x}-{y}", None, options, x) for x in KEYS for y, options in (_OUTPUTS | _mixes(x)).items()),
    *(Case(f"{x}-{y}", None, _OUTPUTS[y], x) for x in TEXT_ONLY for y in ("nvfp4", "int4")),
    *(Case(f"{x}-{y}", None, options, x) for x in KEYS for y, options in _OTHERS.items()),
    *(Case(f"{x}-{y}", None, z, x) for x in _PLAIN_ATTENTION + _WITH_CACHE_SCALES for y, z in _CACHES.items()),
    *(
        Case(f"{x}-{y}-excluded", None, _OUTPUTS[y] | {"exclude": ["model.layers.0.*experts"]}, x)
        for x in _STACKED
        for y in ("nvfp4", "int4")
    ),
    *(Case(f"{x}-{y}", None, z, x, only="vllm") for x in KEYS for y, z in _HUMMING.items() if x not in _NO_HUMMING),
    *(
        Case(f"qwen3_5_moe-{x}-head", None, _INT4 | {"layer_format": {"lm_head": x}}, "qwen3_5_moe")
        for x in ("int4", "int8")
    ),
    *(Case(f"qwen4_moe-{x}-fp8-table", None, _OUTPUTS[x] | _FP8_TABLE, "qwen4_moe") for x in ("nvfp4", "int4")),
    *(
        Case(f"{family}-{y}", None, options, family, draft=True, only=engine)
        for family, engine in _WITH_DRAFTS.items()
        for y, options in _DRAFTS.items()
    ),
    *(Case(f"{x}-{y}", None, z, x, draft=True) for x in _BUILT_IN_DRAFTS for y, z in _WHOLE_DRAFTS.items()),
    Case("glm4_moe-int4-cached-draft", None, _DRAFTS["int4-quantized-draft"] | FP8_CACHE, "glm4_moe", draft=True),
    *(
        Case(f"{x}-nvfp4-quantized-draft", None, _NVFP4 | {"quantize_mtp": True}, x, draft=True, only="vllm")
        for x in _WITH_DRAFTS
    ),
    *(
        Case(f"{family}-{y}-served-{engine}", None, options, family, only=engine)
        for engine, families in _SERVED.items()
        for family in families
        for y, options in _served(family).items()
    ),
    *(Case(f"mistral4-tp2-served-{x}", None, _INT4 | {"tp": 2}, "mistral4", only=x) for x in _SERVED),
    Case("minimax_m2-int4-all-served-vllm", None, _OUTPUTS["int4-all"], "minimax_m2", only="vllm"),
]
CASES = {case.name: case for case in _CASES}
