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
    *(Case(f"{family}-nvfp4", title, DEFAULT, family) for family, title in FAMILIES.items()),
    *(Case(f"{x}-int4-all", title, INT4 | ALL, x) for x, title in FAMILIES.items() if x != "deepseek_v4"),
    *(Case(f"{x}-int4", title, INT4, x, only="ktransformers") for x, title in FAMILIES.items() if x != "deepseek_v4"),
    *(Case(f"{x}-nvfp4-all", None, DEFAULT | ALL, x) for x in ("glm4_moe", "qwen3_moe", "granitemoe")),
    Case("swapped-nibbles", None, NVFP4, damage="swap_nibbles"),
    Case("inverted-global-scale", None, NVFP4, damage="invert_global_scales"),
    Case("wrong-ignore-list", None, NVFP4 | MLP, damage="ignore_dense_mlp"),
    Case("int4-swapped-nibbles", None, INT4, damage="swap_nibbles"),
    Case("w4a4-inverted-global-scale", None, W4A4, damage="invert_global_scales", only="ktransformers"),
    Case("int4-wrong-ignore-list", None, INT4 | MLP, damage="ignore_dense_mlp", only="ktransformers"),
]
CASES = {case.name: case for case in _CASES}
