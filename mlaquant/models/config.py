"""Reading and editing the keys of config.json, whatever the family."""

from collections.abc import Iterator, Mapping
from typing import Any

Config = dict[str, Any]

FAMILY_KEY = "mlaquant_family"
"""Where an output's config.json keeps a recipe's description of its family, so that the two stay together."""
_NOT_FOR_BUILDING = ("auto_map", "quantization_config", "compression_config", "output_router_logits", FAMILY_KEY)
_OF_THE_WRAPPER = ("model_type", "architectures", "quantization_config", "tie_word_embeddings", FAMILY_KEY)


class LenientConfig(Config):
    """A config whose getters take a value of the wrong type for an absent one."""

    def number(self, key: str, default: int = 0) -> int:
        value = self.get(key)
        return value if type(value) is int else default

    def entry(self, key: str, layer: int) -> object:
        """One layer's value, from a key that lists them all."""
        values = self.get(key)
        return values[layer] if isinstance(values, list | str) and layer < len(values) else None

    def count(self, key: str, layer: int) -> int:
        return value if type(value := self.entry(key, layer)) is int else 0

    def listed(self, key: str) -> list[object]:
        return values if isinstance(values := self.get(key), list) else []

    def section(self, key: str) -> "LenientConfig":
        nested = self.get(key)
        return LenientConfig(nested if isinstance(nested, dict) else {})


def text_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config with the keys of a nested `text_config` hoisted. Where engines prefer the wrapper's, those stay."""
    if not isinstance(nested := config.get("text_config"), dict):
        return dict(config)
    outer = {key: value for key, value in config.items() if key not in ("text_config", "vision_config")}
    return outer | nested | {key: outer[key] for key in _OF_THE_WRAPPER if outer.get(key) is not None}


def buildable(config: Mapping[str, Any]) -> Config:
    """The keys that transformers may build from. Some others can name kernels on the Hub, which it would run."""
    return {
        key: buildable(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key == "__float__"
        or not (key in _NOT_FOR_BUILDING or str(key).startswith("_") or str(key).endswith("_implementation"))
    }


def with_keys(config: Mapping[str, Any], keys: Mapping[str, Any]) -> Config:
    """The config with these keys of its language model set or, for None, removed. A wrapper's copies follow."""
    if isinstance(nested := config.get("text_config"), dict):
        outer = {key: x for key, x in keys.items() if key in config} | {"text_config": with_keys(nested, keys)}
        return {key: x for key, x in (dict(config) | outer).items() if x is not None or key not in keys}
    return {key: x for key, x in {**config, **keys}.items() if x is not None or key not in keys}


def misfit_routing(config: Mapping[str, Any], experts: int) -> Iterator[tuple[str, str]]:
    """Each router key that does not fit the count of experts, with the end of the sentence "KEY is ..."."""

    def number(*keys: str) -> tuple[str, int | None]:
        return next(((key, config[key]) for key in keys if type(config.get(key)) is int), ("", None))

    key, top = number("num_experts_per_tok", "num_experts_per_token")
    if top is not None and not 0 < top <= experts:
        yield key, f"{top}, but a token takes from 1 to {experts} experts"
    key, groups = number("n_group", "num_expert_group")
    if groups is None or config.get("topk_method") == "greedy":
        return
    if groups < 1 or experts % groups:
        yield key, f"{groups}, which does not divide the {experts} experts"
    elif groups == experts > 1 and config.get("topk_method") != "group_limited_greedy":
        yield key, f"{groups}, but a group is scored by its two best experts, and would have one"
    key, chosen = number("topk_group")
    if chosen is not None and not 0 <= chosen <= groups:
        yield key, f"{chosen}, but the router has {groups} to choose from"
