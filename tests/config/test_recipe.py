import pytest
import yaml

from mlaquant import Gates, InputError, Recipe, load_recipe, quantize
from mlaquant.cli.main import cli
from mlaquant.config.recipe_file import recipe_names


@pytest.mark.parametrize("name", recipe_names())
def test_every_named_recipe_runs_and_loads_in_both_servers(toy, out, name):
    result = quantize(toy(), out, recipe=name.upper())
    assert result.engines["vllm"].loads and result.engines["sglang"].loads
    assert all("can make some texts collapse" in warning for warning in result.warnings)
    assert bool(result.warnings) == (name == "int4-smallest")


def test_the_default_recipe_is_named():
    assert load_recipe("nvfp4-experts").resolved() == Recipe().resolved()


def test_flags_override_the_recipe(toy, tmp_path, run):
    recipe = run("quantize", toy(), tmp_path / "a", "--recipe", "int4-smallest", "--scope", "MLP").json["recipe"]
    assert (recipe["format"], recipe["group_size"], recipe["scope"]) == ("int4", 128, "mlp")
    recipe = run("quantize", toy(), tmp_path / "b", "--recipe", "nvfp4-all", "--format", "int4").json["recipe"]
    assert (recipe["layout"], recipe["group_size"], recipe["scope"]) == ("compressed-tensors", 32, "all")


def test_absent_flags_leave_the_recipes_values(toy, tmp_path, refused):
    (tmp_path / "r.yaml").write_text("layout: compressed-tensors\nengine: [vllm]\neplb: true")
    assert "EPLB" in refused(toy(), "--recipe", tmp_path / "r.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_recipes_as_people_save_them(tmp_path, encoding):
    text = "# mine\n\nFormat: INT4\ngroup-size: '64'\nexclude: '*.o_proj'\ninclude:\n"
    (tmp_path / "r.yaml").write_text(text, encoding, newline="\r\n")
    assert load_recipe(tmp_path / "r.yaml") == Recipe(format="int4", group_size=64, exclude=["*.o_proj"])


def test_leading_zeros_are_decimal(tmp_path):
    (tmp_path / "r.yaml").write_text("samples: 0100\nseq_len: 0128\nseed: 0x10\ncolumn: '007'")
    assert load_recipe(tmp_path / "r.yaml") == Recipe(samples=100, seq_len=128, seed=16, column="007")
    assert yaml.safe_load("[0100, 0128]") == [64, "0128"]  # other users of the library are not affected


@pytest.mark.parametrize(
    "text, words",
    [
        ("grup_size: 32", "Unknown key 'grup_size'. Did you mean 'group_size'"),
        ("format: int9", "'format' cannot be 'int9'"),
        ("scope: all\nScope: mlp", "'scope' is given twice"),
        ("format: int4\nlayout: modelopt", "NVFP4 only"),
        ("group_size: 32", "is for INT4"),
        ("include: [1]", "'include'"),
        ("exclude: *o_proj", "quotes"),
        ("tp: 0", "'tp'"),
        ("eplb: maybe", "'eplb'"),
        ("version: 2", "Upgrade"),
        ("- int4", "key: value"),
        ("", "key: value"),
        ("format: !!python/name:os.getcwd", "constructor"),
        pytest.param("include: " + "[" * 2000, "r.yaml", id="deep"),
        pytest.param("#" * (2**20 + 1), "1 MiB", id="large"),
    ],
)
def test_bad_recipes(tmp_path, text, words):
    (tmp_path / "r.yaml").write_text(text)
    with pytest.raises(InputError, match=words):
        load_recipe(tmp_path / "r.yaml")


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'int4-experts'"):
        load_recipe("int4-expert")


def test_each_flag_that_is_no_key_is_sent_to_the_command_line(tmp_path):
    keys = {*vars(Recipe()), *vars(Gates()), "recipe", "no_push", "as_json"}
    for parameter in (x for x in cli.commands["quantize"].params if x.name not in keys):
        (tmp_path / "r.yaml").write_text(f"{parameter.name}: 1")
        with pytest.raises(InputError, match=f"(?i)Give {parameter.opts[0]} on the command line"):
            load_recipe(tmp_path / "r.yaml")
