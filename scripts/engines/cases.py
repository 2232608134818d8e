"""What the engines are given: each format, layout, scope and family, the ways to launch them, and the controls."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Case:
    name: str
    title: str | None
    """Its row in the manual's table, if it has one. Cases with one title share a row."""
    options: dict | None = field(default_factory=dict)
    """Those of `quantize`. None stands for the source itself, which shows the engine's own BF16 difference."""
    family: str = "deepseek_v3"
    split: dict | None = None
    """The options of `split`, if it is a split that is served."""
    draft: bool = False
    """Whether the source has an MTP layer, which the engine is to speculate with."""
    damage: str | None = None
    """A function in `damage`. The engine must then stop, or disagree with the sound checkpoint."""
    flagless: bool = False
    """Whether the engine gets only the folder, in the place of the printed command."""
    only: str | None = None
    """The one engine that it is for. In that engine's cell, it takes the place of the row's other cases."""

    @property
    def ranks(self) -> int:
        asked = (self.options or {}) | (self.split or {})
        return max(asked.get(key, 1) for key in ("tp", "ep", "ranks"))

    @property
    def is_calibrated(self) -> bool:
        options = self.options or {}
        return options.get("format") == "nvfp4" or bool(options.keys() & {"kv_cache", "prune"})

    @property
    def is_four_bit(self) -> bool:
        """Whether it has NVFP4 or INT4 alone. KTransformers and llama.cpp are given no others."""
        options = self.options or {}
        return options.get("format") in ("nvfp4a16", "nvfp4", "int4") and "layer_format" not in options

    def is_for(self, engine: str) -> bool:
        """Neither KTransformers' command nor llama.cpp's speculates or deals out experts. The second is one process."""
        speculates = self.draft and "quantize_mtp" not in self.options
        lacking = {
            "ktransformers": speculates or self.flagless or "ep" in self.options,
            "llama.cpp": speculates or self.flagless or self.ranks > 1,
        }
        return self.only in (None, engine) and not lacking.get(engine)


def baseline(family: str) -> Case:
    return Case(f"{family}-bf16", None, None, family)


TENSORS, MLP, ALL, FP8_REST = {"layout": "compressed-tensors"}, {"scope": "mlp"}, {"scope": "all"}, {"rest": "fp8"}
DEFAULT, MODELOPT = {"format": "nvfp4a16"}, {"layout": "modelopt"}
NVFP4, INT4, W4A4 = DEFAULT | MODELOPT, {"format": "int4"}, {"format": "nvfp4"} | MODELOPT
INT8 = {"format": "int8"}
FP8_CACHE, MTP, TWO_RANKS = {"kv_cache": "fp8"}, {"quantize_mtp": True}, {"ranks": 2, "ranks_per_node": 2}
FORMATS = {
    "nvfp4": ("NVFP4, modelopt layout", NVFP4),
    "nvfp4-ct": ("NVFP4, compressed-tensors", NVFP4 | TENSORS),
    "int4": ("INT4", INT4),
    "w4a4": ("W4A4, modelopt layout", W4A4),
    "w4a4-ct": ("W4A4, compressed-tensors", W4A4 | TENSORS),
}
FAMILIES = {
    "deepseek_v2": "DeepSeek V2",
    "deepseek_v32": "DeepSeek V3.2",
    "deepseek_v4": "DeepSeek V4",
    "kimi_k2": "Kimi K2",
    "kimi_k25": "Kimi K2.5",
    "kimi_linear": "Kimi Linear",
    "kimi_k3": "Kimi K3",
    "glm4_moe": "GLM-4.5 to 4.7",
    "glm4_moe_lite": "GLM-4.7-Flash",
    "glm_5": "GLM-5",
    "mimo_v2_flash": "MiMo-V2-Flash",
    "qwen3_moe": "Qwen3",
    "qwen3_5_moe": "Qwen3.5",
    "granitemoe": "Granite",
}
LARGE, LARGE_SIZES = "deepseek_v3-large", {"num_hidden_layers": 6, "hidden_size": 256, "moe_intermediate_size": 256}
"""It stands for a family: V3 with a layer of experts for each format of a mix, and the least sizes of vLLM's W4A8."""


def mix(experts: str, **others: str) -> dict:
    """`experts` has a label for each layer from 1 on. In the other globs, `__` stands for a dot."""
    labels = {f"model.layers.{layer}.*.experts": label for layer, label in enumerate(experts.split(), 1)}
    return {"layer_format": labels | {f"*.{glob.replace('__', '.')}": label for glob, label in others.items()}}


WEIGHTS_MIX = mix(
    "int4-g32 int8-g64 nvfp4a16 int4-g128 bf16",
    layers__0__mlp__gate_proj="int8-g128",
    layers__0__mlp__down_proj="nvfp4a16",
    shared_experts="int4-g64",
    layers__1__mlp__shared_experts="int8-g32",
    layers__2__mlp__shared_experts__down_proj="bf16",
    layers__3__mlp__shared_experts__up_proj="nvfp4a16",
    o_proj="int8-g128",
    q_b_proj="int4-g32",
    layers__1__self_attn="int8-g32",
    layers__2__self_attn__q_a_proj="nvfp4a16",
    layers__3__self_attn__q_a_proj="int4-g64",
)
FULL_MIX = mix(
    "int4-g64 int8-g128 nvfp4a16 fp8 bf16",
    layers__0__mlp__gate_proj="fp8",
    layers__0__mlp__down_proj="int4-g128",
    shared_experts="int8-g32",
    layers__1__mlp__shared_experts="fp8",
    layers__2__mlp__shared_experts__up_proj="fp8",
    layers__3__mlp__shared_experts__down_proj="fp8",
    o_proj="fp8",
    q_b_proj="nvfp4a16",
    layers__1__self_attn="fp8",
    layers__2__self_attn__q_a_proj="fp8",
    layers__3__self_attn__o_proj="int4-g32",
)
NARROW_MIX = mix(
    "int3-g128 int2-g32 int5-g64 int6-g32 int4-g32",
    layers__0__mlp="int5-g32",
    shared_experts="int6-g128",
    layers__1__mlp__shared_experts="int3-g32",
    o_proj="int3-g64",
    layers__2__self_attn="int6-g64",
    layers__3__self_attn__q_a_proj="int2-g64",
)
# FP8 takes the target `Linear`, so the config names every other matrix, and a name that an engine lacks shows.
BY_NAME = INT8 | ALL | mix("fp8")
FAMILY_MIXES = {
    **dict.fromkeys(("deepseek_v2", "kimi_k25", "kimi_k3", "glm4_moe_lite", "glm_5", "mimo_v2_flash"), BY_NAME),
    **dict.fromkeys(("qwen3_moe", "qwen3_5_moe"), BY_NAME),
    "kimi_linear": INT8 | ALL | mix("fp8", shared_experts="bf16"),
    "glm4_moe": INT8 | ALL | mix("int4", shared_experts="fp8"),
    "granitemoe": INT8 | ALL | mix("nvfp4a16", layers__0__self_attn__o_proj="fp8"),
}
"""Kimi K2 has the class of V3, and V3.2 the code of GLM-5. V4 takes no mix."""
W4A8, PORTABLE, NARROW = {"format": "w4a8"}, "A mix of INT4, INT8, NVFP4, FP8 and BF16", "INT2, INT3, INT5 and INT6"
FP8_DRAFT = {"layer_format": {"model.layers.3": "fp8", "*kv_b_proj": "fp8"}}
"""With --rest fp8, it gives the formats that are kept of an FP8 release."""

_CASES = [
    *(Case(name, title, options) for name, (title, options) in FORMATS.items()),
    Case("nvfp4-flagless", "The default output, with no launch flag", DEFAULT, flagless=True),
    Case("int4-g64", "INT4 in groups of 64 or 128", INT4 | {"group_size": 64}),
    Case("int4-g128", "INT4 in groups of 64 or 128", INT4 | {"group_size": 128}, "kimi_k2"),
    Case("nvfp4-mlp", "`--scope mlp`", NVFP4 | MLP),
    Case("int4-mlp", "`--scope mlp`", INT4 | MLP),
    *(Case(f"{name}-all", "`--scope all`", options | ALL) for name, (_, options) in FORMATS.items()),
    Case("nvfp4-kv-b", "`kv_b_proj` in NVFP4", NVFP4 | ALL | {"include": ["*.kv_b_proj"]}),
    Case("nvfp4-exclude", "Some layers' experts unquantized", NVFP4 | {"exclude": ["model.layers.1.*"]}),
    Case("int4-exclude", "Some layers' experts unquantized", INT4 | {"exclude": ["model.layers.1.*"]}),
    Case("nvfp4-fp8-rest", "`--rest fp8`", DEFAULT | FP8_REST),
    Case("int4-fp8-rest", "`--rest fp8`", INT4 | FP8_REST),
    Case("w4a4-fp8-rest", "`--rest fp8`", W4A4 | FP8_REST),
    Case("nvfp4-fp8-cache", "`--kv-cache fp8` with MLA", NVFP4 | FP8_CACHE),
    Case("int4-fp8-cache", "`--kv-cache fp8` with MLA", INT4 | FP8_CACHE),
    Case("qwen3_moe-nvfp4-fp8-cache", "`--kv-cache fp8` without MLA", NVFP4 | FP8_CACHE, "qwen3_moe"),
    Case("qwen3_moe-int4-fp8-cache", "`--kv-cache fp8` without MLA", INT4 | FP8_CACHE, "qwen3_moe"),
    Case("granitemoe-nvfp4-fp8-cache", "`--kv-cache fp8` without MLA", NVFP4 | FP8_CACHE, "granitemoe"),
    Case("nvfp4-pruned", "`--prune 25%`", DEFAULT | {"prune": "25%"}),
    Case("nvfp4-draft", "MTP speculation", DEFAULT, draft=True),
    Case("int4-draft", "MTP speculation", INT4, draft=True),
    Case("nvfp4-quantized-draft", "`--quantize-mtp`, modelopt layout", NVFP4 | MTP, draft=True),
    Case("int4-quantized-draft", "`--quantize-mtp`, compressed-tensors", INT4 | MTP, draft=True),
    Case("nvfp4-all-tp2", "`--tp 2`", NVFP4 | ALL | {"tp": 2}),
    Case("int4-all-tp2", "`--tp 2`", INT4 | ALL | {"tp": 2}),
    Case("nvfp4-ep2", "`--tp 2 --ep 2`", DEFAULT | {"tp": 2, "ep": 2}),
    Case("int4-ep2", "`--tp 2 --ep 2`", INT4 | {"tp": 2, "ep": 2}),
    Case("nvfp4-split", "`split --ranks 2`", DEFAULT, split=TWO_RANKS),
    Case(
        "int4-split-round-robin",
        "`split --placement round-robin`",
        INT4,
        split=TWO_RANKS | {"placement": "round-robin"},
    ),
    Case("int8", "INT8", INT8 | ALL),
    Case("fp8", "Block FP8", {"format": "fp8"} | ALL),
    Case("w4a8", "W4A8", W4A8, LARGE),
    Case("w4a8-all", "W4A8 with `--scope all`", W4A8 | ALL, LARGE),
    Case("mix-weights", PORTABLE, WEIGHTS_MIX, LARGE),
    Case("mix-fp8", PORTABLE, FULL_MIX, LARGE),
    Case("mix-fp8-tp2", "Such a mix with `--tp 2`", FULL_MIX | {"tp": 2}, LARGE),
    Case("mix-weights-ep2", "Such a mix with `--tp 2 --ep 2`", WEIGHTS_MIX | {"tp": 2, "ep": 2}, LARGE),
    Case("mix-narrow", NARROW, NARROW_MIX, LARGE),
    Case("mix-narrow-tp2", None, NARROW_MIX | {"tp": 2}, LARGE),
    Case("mix-w4a8", "W4A8 beside other formats", mix("w4a8 int8 w4a8 int4 fp8", o_proj="int8"), LARGE),
    Case("budget", "What `--max-size` chose", {"max_size": "17MB"}, LARGE),
    Case("budget-narrow", None, {"max_size": "11MB", "engine": ["vllm"]}, LARGE, only="vllm"),
    Case("mix-draft", "A mix with MTP speculation", INT4 | ALL | mix("int8", shared_experts="fp8"), draft=True),
    Case("fp8-draft", "An MTP layer in FP8 beside NVFP4", DEFAULT | FP8_REST | MTP | FP8_DRAFT, draft=True),
    Case("int8-head", "`lm_head` in INT8", INT4 | {"layer_format": {"lm_head": "int8"}}),
    *(Case(f"{x}-mix", "A mix in the other families", options, x) for x, options in FAMILY_MIXES.items()),
    Case("glm4_moe-mix-shared", None, INT4 | MLP | mix("int8"), "glm4_moe"),
    *(Case(f"{family}-nvfp4", title, DEFAULT, family) for family, title in FAMILIES.items()),
    *(Case(f"{x}-int4-all", title, INT4 | ALL, x) for x, title in FAMILIES.items() if x != "deepseek_v4"),
    *(Case(f"{x}-int4", title, INT4, x, only="ktransformers") for x, title in FAMILIES.items() if x != "deepseek_v4"),
    *(Case(f"{x}-nvfp4-all", None, DEFAULT | ALL, x) for x in ("glm4_moe", "qwen3_moe", "granitemoe")),
    Case("swapped-nibbles", None, NVFP4, damage="swap_nibbles"),
    Case("inverted-global-scale", None, NVFP4, damage="invert_global_scales"),
    Case("wrong-ignore-list", None, NVFP4 | MLP, damage="ignore_dense_mlp"),
    Case("int4-swapped-nibbles", None, INT4, damage="swap_nibbles"),
    Case("mix-swapped-nibbles", None, WEIGHTS_MIX, LARGE, damage="swap_nibbles"),
    Case("w4a4-inverted-global-scale", None, W4A4, damage="invert_global_scales", only="ktransformers"),
    Case("int4-wrong-ignore-list", None, INT4 | MLP, damage="ignore_dense_mlp", only="ktransformers"),
]
CASES = {case.name: case for case in _CASES}
