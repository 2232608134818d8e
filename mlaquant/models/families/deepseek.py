"""DeepSeek V2, V3 and V3.2. The engines build every near relative with the same classes."""

# ruff: noqa: RUF001 (its tokens are spelled with wide bars)

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import Config
from mlaquant.models.family import Family
from mlaquant.models.linears import MLA, MLPS
from mlaquant.models.parsers import Parser, Parsers
from mlaquant.models.quirks import Quirks
from mlaquant.models.rewrites import Rewrite
from mlaquant.utils.engine_names import ON_SGLANG, SERVING, VLLM
from mlaquant.utils.faults import Fault, launch_with

SIGMOID_ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
EVERY_LAYER = {"moe_layer_freq": 1}
AS_V3 = Rewrite("deepseek_v3", removed=("auto_map",), assumed=SIGMOID_ROUTING, defaults=EVERY_LAYER)

KIMI_TOOLS = (Parser(("<|tool_calls_section_begin|>",), "kimi_k2", "kimi_k2"),)
_GLM_TOOLS = (Parser(("}<arg_key>",), "glm47", "glm47"), Parser(("<arg_key>",), "glm45", "glm"))
GLM_PARSERS = Parsers(_GLM_TOOLS, (Parser(("[gMASK]", "<think>"), "glm45", "glm45"),))
_V31_TOOLS = Parser(("<｜tool▁sep｜>",), "deepseek_v31", "deepseekv31")
# Kimi and GLM can be renamed to V3, and keep their templates.
_TOOLS = (Parser(("<｜tool▁sep｜>", "```json"), "deepseek_v3", "deepseekv3"), _V31_TOOLS, *KIMI_TOOLS, *_GLM_TOOLS)
_REASONING = (
    Parser(("<｜Assistant｜>", " thinking"), "deepseek_v3", "deepseek-v3"),
    Parser(("<｜Assistant｜>", "</think>"), "deepseek_r1", "deepseek-r1"),
    Parser(("<|im_middle|>", "<think>"), "kimi_k2", "kimi_k2"),
    *GLM_PARSERS.reasoning,
)


def deepseek_parsers(tools: str, reasoning: str, *earlier: Parser) -> Parsers:
    """By version, for the releases that have code in the place of a chat template. Their first token marks them."""
    own = partial(Parser, ("<｜begin▁of▁sentence｜>",))
    calls = own(f"deepseek_{tools}", f"deepseek{tools}")
    return Parsers((*earlier, calls), (own(f"deepseek_{reasoning}", f"deepseek-{reasoning}"),))


@dataclass(frozen=True)
class Deepseek(Family):
    own_sglang_class: bool = False
    """Whether SGLang has a class for it that sets `moe_layer_freq` itself, and always scores by sigmoid."""

    def assumed_keys(self, saved: Config) -> Config:
        routing = {**SIGMOID_ROUTING, **self.routing} if self.routing["scoring_func"] == "sigmoid" else {}
        assumed = routing | EVERY_LAYER | {"pad_token_id": None}
        return {key: value for key, value in assumed.items() if key not in saved}

    def config_faults(self, model: Architecture) -> Iterator[Fault]:
        config, readers = model.config, (VLLM,) if self.own_sglang_class else SERVING
        frequency = config.get("moe_layer_freq", 1)
        if type(frequency) is not int or frequency < 1:
            effect = "the layer number is divided by it, which raises while the model is built"
            fix = "write 1, and count the leading dense layers in 'first_k_dense_replace'"
            detail = f"{frequency!r:.60}, not a positive whole number"
            yield Fault("config-layer-freq", "moe_layer_freq", effect, fix, readers, detail=detail)

        # An absent key is only a warning: the checkpoint's own config class may supply it.
        def absent(rule: str, key: str, effect: str, value: str, engines: tuple[str, ...]) -> Iterator[Fault]:
            if key not in config:
                yield Fault(rule, key, effect, f'add "{key}": {value}', engines, blocks=False, detail="absent")

        raises = "SGLang reads it without a default, and raises unless the config's class has one"
        yield from absent("config-pad-token", "pad_token_id", f"{raises}, as transformers' own do", "null", ON_SGLANG)
        if not self.own_sglang_class:
            yield from absent("config-layer-freq", "moe_layer_freq", raises, "1", ON_SGLANG)
        if self.routing["scoring_func"] == "sigmoid":
            effect = "vLLM builds no router bias and stops at its tensor, unless the config's class supplies the key"
            yield from absent("config-routing", "topk_method", effect, '"noaux_tc"', readers)
            if not self.own_sglang_class:
                effect = "vLLM routes by softmax and SGLang raises, unless the config's class supplies the key"
                yield from absent("config-routing", "scoring_func", effect, '"sigmoid"', SERVING)

        if config.get("rope_interleave") is False:
            effect = "vLLM's MLA interleaves whatever this says, and so rotates the wrong pairs"
            yield Fault("config-rope", "rope_interleave", effect, "use another engine", (VLLM,), detail="false")
        if self.routing.get(key := "indexer_rope_interleave") and not config.get(key):
            effect = "the engines then rotate other pairs in the indexer than transformers and the release do"
            yield Fault("config-rope", key, effect, f'set "{key}": true', SERVING, blocks=False, detail="not true")
        if config.get("index_topk", 0) is None:
            effect = "vLLM turns sparse attention on wherever the key exists, and then fails on its value"
            yield Fault("config-sparse-attention", "index_topk", effect, "remove the key", (VLLM,), detail="null")
        if config.get("model_type") == "deepseek_v32" and config.get("architectures") == [self.classes[0]]:
            advice = "launch with {}: under V3's class it does not pick V3.2's chat encoding"
            yield launch_with("family-class", "architectures", advice, VLLM, "--tokenizer-mode deepseek_v32")


_CLASSES = ("DeepseekV3", "DeepseekV2", "DeepseekV32", "Glm4MoeLite", "GlmMoeDsa")
V3 = Deepseek(
    "DeepSeek V3",
    MLA | MLPS,
    classes=tuple(f"{name}ForCausalLM" for name in _CLASSES),
    has_draft_class=True,
    parsers=Parsers(_TOOLS, _REASONING),
    quirks=Quirks(llama_cpp_drops_mtp=True),
)
RELATIVE = replace(V3, quirks=Quirks(), engine_count_keys=V3.expert_count_keys)

_V32_NOTES = (
    "model_type stays deepseek_v32 and the indexer stays. Under deepseek_v3, transformers would attend to every "
    "token, which is the same only up to index_topk tokens.",
    "vLLM now builds its general DeepSeek model, not the one tuned for V3.2, and no longer picks V3.2's chat "
    "encoding: serve with --tokenizer-mode deepseek_v32.",
)

FAMILIES = {
    "deepseek_v2": replace(
        RELATIVE,
        title="DeepSeek V2",
        routing={"scoring_func": "softmax"},
        has_draft_class=False,
        why_no_rewrite="it routes by softmax, and transformers' V3 always routes by sigmoid and a bias",
    ),
    "deepseek_v3": V3,
    "deepseek_v32": replace(
        RELATIVE,
        title="DeepSeek V3.2",
        parsers=deepseek_parsers("v32", "v3", _V31_TOOLS),
        rewrites={"deepseek_v3": Rewrite("deepseek_v32", sparse=True, notes=_V32_NOTES)},
    ),
}
