import inspect
from pathlib import Path

import numpy as np
import pytest

import mlaquant
from mlaquant import InputError, Recipe
from mlaquant.cli.main import cli
from mlaquant.config.evaluation import EvalConfig
from mlaquant.config.generation import GenerateConfig
from mlaquant.config.push import PushConfig
from mlaquant.config.split import SplitConfig

WRITTEN_OTHERWISE = {"as_json", "no_push", "cache_dir", "no_cache", "checkpoints"}


@pytest.mark.parametrize("name", cli.commands)
def test_each_flag_is_a_keyword_of_its_function(name):
    flags = {parameter.name for parameter in cli.commands[name].params} - WRITTEN_OTHERWISE
    assert flags <= set(inspect.signature(getattr(mlaquant, name)).parameters)


@pytest.mark.parametrize("function", [mlaquant.quantize, mlaquant.validate, mlaquant.split, mlaquant.push])
def test_an_unknown_keyword_suggests_the_nearest(function):
    with pytest.raises(InputError, match=r"Unknown key '(eplbb|decod)'. Did you mean '(eplb|decode)'"):
        function("a", "b", **{"decod" if function is mlaquant.validate else "eplbb": True})


@pytest.mark.parametrize(
    "config, keywords, words",
    [
        (EvalConfig, {"seq_len": 1}, "--seq-len must be at least 2"),
        (EvalConfig, {"samples": True}, "--samples must be a whole number"),
        (EvalConfig, {"seed": -1}, "--seed must be at least 0"),
        (EvalConfig, {"text": [1]}, "must be a file"),
        (EvalConfig, {"batch_size": 32}, "--batch-size needs --decode or --tasks"),
        (GenerateConfig, {"temperature": float("nan")}, "--temperature must be a finite number"),
        (GenerateConfig, {"temperature": 1, "top_p": 1.5}, "--top-p must be at most 1"),
        (PushConfig, {"force": "no"}, "--force must be true or false"),
        (PushConfig, {"message": " "}, "--message is empty"),
        (SplitConfig, {"ranks": None}, "--ranks must be a whole number"),
        (Recipe, {"seed": 2**32}, "'seed' must be at most 4294967295"),
    ],
)
def test_a_bad_value_is_named(config, keywords, words):
    with pytest.raises(InputError, match=words):
        config.of(keywords)


def test_values_are_normalized():
    assert SplitConfig(ranks=np.int64(2), placement="Round_Robin", engine="VLLM", redundant=None) == SplitConfig(
        ranks=2, placement="round-robin", engine=["vllm", "vllm"]
    )
    assert EvalConfig(text=Path("caf\udce9.txt")).text == ("caf\udce9.txt",)
    assert GenerateConfig(temperature=np.float32(0.5)).temperature == 0.5
    assert Recipe(format="nvfp4a16").format_given and not Recipe().override({"scope": "all"}).format_given


def test_a_recipe_hands_its_keys_on_under_each_commands_names():
    recipe = Recipe(samples=7, eval_samples=3, decode=True, push="a/b", include="x", push_include="y", tp=2)
    assert EvalConfig.of(recipe.eval_options()) == EvalConfig(samples=3, decode=True)
    assert PushConfig.of(recipe.push_options()) == PushConfig(include=["y"], tp=2)
