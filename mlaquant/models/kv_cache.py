"""The memory that an engine's KV cache takes on one GPU, from the config."""

from collections.abc import Callable

from mlaquant.models.architecture import Architecture
from mlaquant.models.config import LenientConfig

_PREFILL_TOKENS = 8192
"""A sliding window's layer also holds the tokens of one step."""
_SCALE_BYTES = 4
_STATE_BYTES = 4 * 128 * 4
"""For each hidden channel of a layer with linear attention: at most four times as many, in heads of 128, in float32."""


def cache_size(model: Architecture, tp: int, in_fp8: bool) -> Callable[[int], int]:
    """The bytes for one sequence, by its tokens. MLA's latents lie whole on every rank."""
    config = LenientConfig(model.config | model.family.transformers_keys(model.config))
    index = config.number("index_head_dim") + _SCALE_BYTES if config.number("index_topk") else 0  # always in FP8
    growing = windowed = 0.0
    for layer in model.cached_layers:
        slides = config.entry("layer_types", layer) == "sliding_attention" and config.number("sliding_window") > 0
        entry = len(model.attentions(layer)) * _entry_bytes(model, config, slides, tp, in_fp8)
        if isinstance(ratio := config.entry("compress_ratios", layer), int):  # a window, and an entry for so many
            windowed += entry
            growing += (entry + index * (ratio == 4)) / ratio if ratio > 0 else 0
        elif slides:
            windowed += entry
        else:
            growing += entry + index
    window = config.number("sliding_window") + _PREFILL_TOKENS
    states = len(model.recurrent_layers) * model.hidden * _STATE_BYTES // tp
    return lambda tokens: states + round(growing * tokens + windowed * min(tokens, window))


def _entry_bytes(model: Architecture, config: LenientConfig, slides: bool, tp: int, in_fp8: bool) -> int:
    """What a token takes in one attention."""

    def number(key: str, default: int = 0) -> int:
        return (slides and config.number(f"swa_{key}")) or config.number(key) or default

    rope, itemsize = number("qk_rope_head_dim"), 1 if in_fp8 else 2
    if "compress_ratios" in config:  # always FP8, with a scale for 64 values, and the rotary part in BF16
        return number("head_dim") + rope + number("head_dim") // 64
    if latent := number("kv_lora_rank") * model.family.is_mla:
        if in_fp8 and number("index_topk"):  # sparse attention has a scale for 128 values, and BF16 as above
            return latent + latent // 128 * _SCALE_BYTES + 2 * rope
        return (latent + rope) * itemsize
    size = number("head_dim", model.hidden // model.heads)
    return (size + number("v_head_dim", size)) * -(-number("num_key_value_heads", model.heads) // tp) * itemsize
