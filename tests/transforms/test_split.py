"""Splits on disk, merging them, and running them on several ranks."""

import json
import os
import random
import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from safetensors.torch import load_file, save_file

from mlaquant import InputError, Recipe, merge, quantize, split
from mlaquant.checkpoint.headers import read_header
from mlaquant.checkpoint.output import copying
from mlaquant.checkpoint.split_reader import expert_places, open_model, open_rank
from mlaquant.config.generation import RuntimeConfig
from mlaquant.engines.check.checker import checkpoint_verdicts, split_verdicts
from mlaquant.engines.check.coverage import coverage_faults
from mlaquant.engines.placement import SplitLayout
from mlaquant.engines.split_rules import SplitDeployment
from mlaquant.formats.tensors import TensorRef
from mlaquant.models.names import natural_order
from mlaquant.runtime.session import load_session
from mlaquant.transforms import copy_job, sharding
from mlaquant.utils.distributed import started
from tests.helpers.oracles import relative_error
from tests.helpers.releases import make_release
from tests.helpers.runtime_toys import CPU, PROMPTS, followed, random_prompts, session_of
from tests.helpers.toys import INDEX, add_mtp_layer, editing, editing_json, files_of, json_of, same_bits, tensors_of

SIZES = {"n_routed_experts": 8, "n_group": 2, "topk_group": 2}
EXPERT = re.compile(r"model\.layers\.1\.mlp\.experts\.(\d+)\..*\.weight(_packed)?")


@pytest.fixture(scope="module")
def made(toy, data, tmp_path_factory):
    """W4A4 and INT4 checkpoints with an MTP layer. Each expert has a size of its own, so no scale fits another."""
    root = tmp_path_factory.mktemp("made")
    source = add_mtp_layer(shutil.copytree(toy(**SIZES), root / "source"))
    with editing(source) as tensors:
        for name in filter(EXPERT.fullmatch, tensors):
            tensors[name] *= 1.3 ** (int(EXPERT.fullmatch(name)[1]) - 4)
    quantize(source, root / "w4a4", format="nvfp4", method="rtn", device="cpu", **data)
    quantize(source, root / "int4", format="int4", device="cpu")
    return root


def assert_same_tensors(first, second):
    got, expected = tensors_of(first), tensors_of(second)
    assert got.keys() == expected.keys() and all(same_bits(got[name], expected[name]) for name in got)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("w4a4", {"ranks": 4, "redundant": 4, "placement": "balanced", "ranks_per_node": 2}),
        ("w4a4", {"ranks": 3, "redundant": 1}),
        ("int4", {"ranks": 3, "placement": "round-robin"}),
        ("int4", {"ranks": 2, "all_experts": True}),
        ("source", {"ranks": 8}),
        ("int4", {"ranks": 1}),
    ],
)
def test_each_folder_has_its_experts_and_all_scales_and_merge_restores_them(
    made, out, tmp_path, kind, settings, monkeypatch
):
    monkeypatch.setattr(sharding, "SHARD_BYTES", 300_000)
    before, whole = files_of(made / kind), tensors_of(made / kind)
    result = split(made / kind, out, **settings)
    slots, ranks = json_of(out / "sglang-expert-location.json")["physical_to_logical_map"][1], settings["ranks"]
    by_rank = [x.tolist() for x in torch.tensor(slots).tensor_split(ranks)]
    for name in result.folders:
        size = settings.get("ranks_per_node", ranks) if name.startswith("node") else 1
        own = {e for rank in by_rank[int(name[5:]) * size :][:size] for e in rank}
        own = set(range(8)) if settings.get("all_experts") else own
        held = tensors_of(out / name)
        assert held.keys() == {x for x in whole if not EXPERT.fullmatch(x) or int(EXPERT.fullmatch(x)[1]) in own}
        assert held.keys() == json_of(out / name / INDEX)["weight_map"].keys()
        assert all(same_bits(held[x], whole[x]) for x in held)
        assert all((out / name / x).read_bytes() == before[x] for x in before if "token" in x or "config" in x)
    assert result.stored_bytes < 1.02 * result.source_bytes and not list(coverage_faults(out))
    assert files_of(made / kind) == before

    merge(out, tmp_path / "merged")
    assert_same_tensors(tmp_path / "merged", made / kind)
    others = {x for x in before if not x.startswith("model") and x != "mlaquant.json"}
    assert {
        x: y for x, y in files_of(tmp_path / "merged").items() if not x.startswith("model") and x != "mlaquant.json"
    } == {x: before[x] for x in others}
    assert merge(out, tmp_path / "merged").nothing_to_do


def test_stacked_experts_are_cut_and_joined_again(toy, out, tmp_path):
    split(toy("granitemoe"), out, ranks=2)
    assert {x.split(".")[5] for x in tensors_of(out / "rank-01") if ".experts." in x} == {"2", "3"}
    merge(out, tmp_path / "merged")
    assert_same_tensors(tmp_path / "merged", toy("granitemoe"))


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k25", "kimi_linear", "qwen3_5_moe"])
def test_a_family_with_names_of_its_own_is_split_under_them(out, tmp_path, name):
    make_release(whole := tmp_path / "whole", name)
    engines = split(whole, out, ranks=2, tp=1).engines
    source, held = open_model(whole), tensors_of(out / "rank-01")
    half, experts = (
        source.architecture.experts // 2,
        re.compile(r".*layers\.1\.\w+\.experts\.(\d+)\.\w+\.weight(_packed)?"),
    )
    assert {int(match[1]) for x in held if (match := experts.fullmatch(x))} == set(range(half, 2 * half))
    assert not list(coverage_faults(out)) and open_rank(out, 1).weights.keys() == source.weights.keys()
    assert engines["vllm"].problems == checkpoint_verdicts(str(whole), Recipe(tp=1, ep=2))["vllm"].problems
    merge(out, tmp_path / "merged")
    assert_same_tensors(tmp_path / "merged", whole)


def test_without_links_the_files_are_copied(made, out, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    result = split(made / "int4", out, ranks=2)
    assert result.stored_bytes > 1.5 * result.source_bytes and not list(coverage_faults(out))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.usefixtures("preloaded")
def test_a_split_gives_the_whole_models_logits(made, tmp_path, ranks):
    (tmp_path / "load.json").write_text(json.dumps({"logical_count": [[0] * 8, [3, 90, 1, 7, 0, 60, 2, 9]]}))
    rests = random_prompts(5, 6, 7, 8)
    with started(ranks, CPU, "mlaquant.runtime.worker") as group:
        for kind, options in (("w4a4", {}), ("int4", {"context_parallel": ranks, "gpu_experts": 1, "draft": "mtp"})):
            split(
                made / kind,
                root := tmp_path / kind,
                ranks=ranks,
                redundant=4,
                placement="balanced",
                load=tmp_path / "load.json",
            )
            slots = json_of(root / "mlaquant-split.json")["physical_to_logical"][1]
            assert slots.count(1) > 1 and slots != sorted(slots)
            whole, session = (
                session_of(made / kind),
                load_session(open_model(root), CPU, RuntimeConfig(**options), group),
            )
            assert relative_error(followed(session, PROMPTS, rests), followed(whole, PROMPTS, rests)) < 1e-5
            assert session.generate(PROMPTS, 6) == whole.generate(PROMPTS, 6)


def test_a_rank_takes_only_its_own_folder_of_this_split(made, tmp_path):
    root, other = tmp_path / "linear", tmp_path / "round-robin"
    for folder in (root, other):
        split(made / "int4", folder, ranks=2, placement=folder.name)
    shutil.rmtree(root / "rank-01")
    with pytest.raises(InputError, match=r"rank-01/mlaquant-split\.json is missing"):
        open_rank(root, 1)
    (other / "rank-01").rename(root / "rank-01")
    with pytest.raises(InputError, match="does not hold rank 1 of this split"):
        open_rank(root, 1)


@pytest.mark.usefixtures("preloaded")
def test_the_commands_run_a_split(made, out, run, text):
    run("split", made / "int4", out, "--ranks", 2, "--placement", "Round-Robin")
    flags = ["--reference", made / "source", "--text", text, "--samples", 2, "--seq-len", 32, "--device", "cpu"]
    got, expected = (run("validate", x, *flags, "--decode", "--decode-tokens", 3).json for x in (out, made / "int4"))
    assert got["kl"] == expected["kl"] and got["decode"]["kl"] == pytest.approx(expected["decode"]["kl"], rel=1e-3)
    assert "one part of a split" in run("generate", out / "rank-01", "--prompt", "x", code=2).json["error"]
    assert "must be 2" in run("generate", out, "--prompt", "x", "--context-parallel", 3, code=2).json["error"]
    (lost := next((out / "rank-01").glob("experts-*"))).unlink()
    assert lost.name in run("generate", out, "--prompt", "x", "--device", "cpu", code=2).json["error"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ranks 3 --engine sglang", "use --redundant 1"),
        ("--ranks 3 --eplb", "use --redundant 1"),
        ("--ranks 3 --redundant 2", "Use --redundant 4"),
        ("--ranks 2 --placement balanced --engine vllm", "no placement from a file"),
        ("--ranks 2 --placement round-robin --engine vllm --eplb", "falls back"),
        ("--ranks 2 --placement round-robin --redundant 2", "no redundant slots"),
        ("--ranks 2 --placement balanced", "needs measured load"),
        ("--ranks 2 --ranks-per-node 1 --engine ktransformers", "--all-experts"),
        ("--ranks 2 --tp 1 --placement round-robin --engine vllm", "all-to-all backend falls back"),
        ("--ranks 4 --ranks-per-node 3", "does not divide"),
        ("--ranks 4 --ep 2", "the same number"),
        ("--ranks 1000000", "too much"),
    ],
)
def test_a_split_that_would_load_wrongly_is_refused(made, out, run, flags, message):
    assert message in run("split", made / "int4", out, *flags.split(), code=2).json["error"]
    assert not out.exists()


def test_a_format_that_the_engine_cannot_balance_is_refused(toy, out, tmp_path):
    quantize(toy(**SIZES), tmp_path / "whole", layout="compressed-tensors")
    assert split(tmp_path / "whole", tmp_path / "plain", ranks=2, engine="vllm").engines["vllm"].loads
    with pytest.raises(InputError, match="vllm: EPLB does not run"):
        split(tmp_path / "whole", out, ranks=2, redundant=2, engine="vllm")


def test_the_launch_commands_match_the_split(made, out):
    engines = split(made / "w4a4", out, ranks=8, redundant=8, ranks_per_node=4).engines
    vllm, sglang = (shlex.split(engines[x].command) for x in ("vllm", "sglang"))

    def value(words, flag):
        return words[words.index(flag) + 1]

    assert int(value(vllm, "--tensor-parallel-size")) * int(value(vllm, "--data-parallel-size")) == 8
    assert json.loads(value(vllm, "--eplb-config")) == {"num_redundant_experts": 8} and "--enable-eplb" in vllm
    assert value(vllm, "--moe-backend") == "marlin" and "--headless" in engines["vllm"].command
    assert [value(sglang, x) for x in ("--ep-size", "--ep-num-redundant-experts", "--nnodes")] == ["8", "8", "2"]
    assert json_of(out / "node-01" / os.path.relpath(value(sglang, "--init-expert-location"), "/model")) == {
        "physical_to_logical_map": [[*range(8), *range(8)]] * 2
    }
    counts = torch.load(out / "ktransformers-expert-load.pt", weights_only=True)["logical_count"]
    assert counts.tolist() == [json_of(made / "w4a4" / "mlaquant-expert-load.json")["logical_count"]]


@pytest.mark.parametrize(("ranks", "nodes"), [(2, 1), (8, 1), (16, 2)])
def test_a_machine_has_up_to_eight_ranks_by_default(made, out, ranks, nodes):
    result = split(made / "source", out, ranks=ranks, redundant=max(ranks - 8, 0))
    assert result.folders[ranks:] == [f"node-0{node}" for node in range(nodes)]
    for engine in ("vllm", "sglang"):
        words = shlex.split(result.engines[engine].command)
        assert ("--nnodes" in words) == (nodes > 1) and ("/model" if nodes > 1 else str(out / "node-00")) in words


def test_kimi_linear_takes_only_the_linear_placement(out, tmp_path):
    make_release(whole := tmp_path / "whole", "kimi_linear")
    with pytest.raises(InputError, match="sglang: it neither moves nor replicates"):
        split(whole, out, ranks=2, placement="round-robin", engine="sglang")
    assert split(whole, out, ranks=2, engine="sglang").engines["sglang"].command


def test_weight_only_nvfp4_has_marlin_in_sglangs_command(made, toy, out, tmp_path):
    quantize(toy(**SIZES), tmp_path / "whole", format="nvfp4a16", layout="modelopt")
    engines = split(tmp_path / "whole", out, ranks=2).engines
    assert engines["sglang"].command.endswith(" --moe-runner-backend marlin")
    assert "marlin" not in str([engines["sglang"].other_notes(), engines["vllm"].command])
    assert "marlin" not in split(made / "w4a4", tmp_path / "other", ranks=2).engines["sglang"].command


@pytest.mark.parametrize("seed", range(6))
def test_a_shard_has_its_tensors_and_its_checksum_however_the_reads_fall(tmp_path, monkeypatch, seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    tensors, stored = {}, {}
    for file in ("a", "b"):
        own = {
            f"{file}{i}": (100 * torch.rand(rng.choice([0, 1, 1, 7, 300]), generator=generator)).to(dtype)
            for i, dtype in enumerate(rng.choices([torch.uint8, torch.bfloat16, torch.float32], k=40))
        }
        save_file(own, tmp_path / file)
        tensors, stored = tensors | own, stored | read_header(tmp_path / file)
    chosen, preadv = {name: stored[name] for name in rng.sample(sorted(stored), 70)}, os.preadv

    def stopping_early(file, views, offset):
        assert len(views) <= 3
        return min(preadv(file, views, offset), rng.randint(1, 200))

    for name, value in (("_BUFFER_BYTES", rng.choice([5, 256, 10**5])), ("_WRITEBACK_BYTES", 1000), ("_IOV_MAX", 3)):
        monkeypatch.setattr(copying, name, value)
    monkeypatch.setattr(os, "preadv", stopping_early)
    digest = copying.write_shard(path := tmp_path / "shard", chosen)
    assert digest == xxhash.xxh3_64_hexdigest(path.read_bytes())
    assert load_file(path).keys() == chosen.keys() and all(
        x.equal(tensors[name]) for name, x in load_file(path).items()
    )

    os.truncate(tmp_path / "a", (tmp_path / "a").stat().st_size - 1)
    with pytest.raises(InputError, match="cut short"):
        copying.write_shard(tmp_path / "other", stored)
    assert not (tmp_path / "other").exists()


def test_shards_are_cut_in_the_natural_order_of_names():
    rng = random.Random(0)
    names = {"".join(rng.choices(["a", "b", "_", ".", ".", "2", "10"], k=rng.randint(1, 9))) for _ in range(2000)}
    (shard,) = sharding.into_shards({name: TensorRef(name, "U8", (1,), Path(), 0) for name in names})
    assert list(shard) == sorted(names, key=natural_order)


def without_an_input_scale(tensors):
    del tensors["model.layers.1.mlp.experts.5.up_proj.input_scale"]


def with_a_long_input_scale(tensors):
    tensors["model.layers.1.mlp.experts.7.down_proj.input_scale"] = torch.ones(2)


def without_a_draft_expert(tensors):
    del tensors["model.layers.2.mlp.experts.3.up_proj.weight"]


def test_a_finished_split_is_not_taken_for_an_unfinished_job(made, out, tmp_path):
    split(made / "w4a4", out, ranks=2)
    with pytest.raises(InputError, match="mlaquant merge"):
        split(out, tmp_path / "again", ranks=2)


def test_a_command_has_every_flag_that_the_format_needs_and_no_note_against_it(toy, out, tmp_path):
    quantize(toy(**SIZES), tmp_path / "whole", method="rtn", scope="mlp", exclude=["*.experts"])
    sglang = split(tmp_path / "whole", out, ranks=4, redundant=4).engines["sglang"]
    assert sglang.command.endswith(" --disable-shared-experts-fusion")
    assert sglang.command.count("--ep-num-redundant-experts") == 1 and "redundant-experts 4" in sglang.command
    assert "launch with" not in str(sglang.other_notes())


@pytest.mark.parametrize("damage", [without_an_input_scale, with_a_long_input_scale, without_a_draft_expert])
def test_one_odd_expert_changes_the_verdicts_as_it_does_for_check(made, out, damage):
    target = Recipe(tp=2, ep=2, eplb=True)
    with editing(shutil.copytree(made / "w4a4", out)) as tensors:
        damage(tensors)
    tensors = (source := open_model(out)).tensors()
    deployment = SplitDeployment.of(SplitLayout(ranks=2), source.architecture, target)
    got = split_verdicts(source, tensors, expert_places(tensors, source.architecture), deployment)
    damaged, sound = (checkpoint_verdicts(str(folder), target) for folder in (out, made / "w4a4"))
    assert [x.problems for x in got.values()] == [x.problems for x in damaged.values()] and damaged != sound


def test_every_file_is_on_the_disk_before_a_config_has_its_name(made, out, monkeypatch):
    events, fsync, replace = [], os.fsync, os.replace
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), events.append(os.fstat(file).st_ino)))
    monkeypatch.setattr(os, "replace", lambda old, new: (events.append(Path(new)), replace(old, new)))
    split(made / "w4a4", out, ranks=2, ranks_per_node=2)
    first = min(events.index(path) for path in out.rglob("config.json"))
    for path in filter(Path.is_file, out.rglob("*")):
        named = events.index(path) if path in events else first  # a link is not renamed
        if path.name != "mlaquant.json":
            assert path.stat().st_ino in events[:named], path
            assert path.name == "config.json" or path.parent.stat().st_ino in events[named * (named < first) : first]


def test_a_stopped_split_goes_on_and_another_needs_overwrite(made, out, tmp_path, monkeypatch):
    original, written = copy_job.write_shard, []

    def failing(path, tensors):
        if "experts-01" in path.name and not written.count("failed"):
            written.append("failed")
            raise OSError(28, "No space left on device")
        written.append(path.name)
        return original(path, tensors)

    monkeypatch.setattr(copy_job, "write_shard", failing)
    monkeypatch.setattr(copy_job, "_THREADS", 1)
    with pytest.raises(Exception, match="No space left"):
        split(made / "int4", out, ranks=2)
    assert not list(out.rglob("config.json"))
    split(made / "int4", out, ranks=2)
    assert len(written) == len(set(written)) == 5  # what was finished is not written again
    assert not list(coverage_faults(out)) and split(made / "int4", out, ranks=2).nothing_to_do

    (out / "rank-00" / "experts-00-00001.safetensors").write_bytes(b"damaged")
    del written[1:]
    written[0] = "failed"
    split(made / "int4", out, ranks=2)
    assert written == ["failed", "experts-00-00001.safetensors"] and not list(coverage_faults(out))

    with pytest.raises(InputError, match="has ranks 2, not 1"):
        split(made / "int4", out, ranks=1)
    (out / "notes.txt").write_text("mine")
    split(made / "int4", out, ranks=1, overwrite=True)
    split(made / "int4", tmp_path / "clean", ranks=1)
    assert files_of(out).keys() == files_of(tmp_path / "clean").keys() | {"notes.txt"}


def flip_a_bit(root):
    data = bytearray((path := root / "rank-01" / "experts-01-00001.safetensors").read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def swap_folders(root):
    for old, new in (("rank-00", "spare"), ("rank-01", "rank-00"), ("spare", "rank-01")):
        (root / old).rename(root / new)


def unlist_scales(root):
    with editing_json(root / "rank-01" / INDEX) as index:
        index["weight_map"] = {x: y for x, y in index["weight_map"].items() if not y.startswith("scales")}


def move_an_expert(root):
    for path in root.rglob("*-*.json"):
        with editing_json(path) as data:
            data.get("physical_to_logical", data.get("physical_to_logical_map"))[1] = [4, 1, 2, 3, 0, 5, 6, 7]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip_a_bit, "checksum"),
        (swap_folders, "from another rank"),
        (unlist_scales, "scales-00001"),
        (move_an_expert, "rank-00: model.layers.1.mlp.experts.4."),
        (lambda root: (root / "rank-01" / "shared-00001.safetensors").unlink(), "shared-00001.safetensors is missing"),
    ],
)
def test_damage_to_a_split_is_found(made, out, tmp_path, damage, message):
    split(made / "int4", out, ranks=2)
    damage(out)
    assert message in str(list(coverage_faults(out)))
    if damage is flip_a_bit:
        with pytest.raises(InputError, match=r"experts-01-00001\.safetensors does not match"):
            merge(out, tmp_path / "merged")


def test_quantize_renames_and_splits_afterwards(toy, out, run, data):
    job = ["quantize", toy("glm4_moe_lite"), out, "--calibration", data["calibration"], "--samples", 2, "--seq-len", 32]
    job += ["--method", "rtn", "--ranks", 2, "--redundant", 2, "--placement", "balanced", "--device", "cpu"]
    result = run(*job, "--rename-to", "DeepSeek_V3").json
    root = out.with_name("out-split")
    assert result["split"]["output"] == str(root) and result["renamed"]["family"] == "deepseek_v3"
    assert json_of(root / "rank-01" / "config.json")["scoring_func"] == "sigmoid" and not list(coverage_faults(root))
    again = run(*job, "--rename-to", "deepseek_v3").json
    assert again["nothing_to_do"] and again["split"]["nothing_to_do"]
    assert "rename_to" in run(*job, code=2).json["error"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rename-to deepseek_v3", "MLA"),
        ("--ranks 3 --engine sglang", "--redundant 2"),
        ("--ranks 2 --placement balanced --calibration none", "measured load"),
        ("--redundant 2", "need --ranks"),
    ],
)
def test_quantize_refuses_a_later_step_before_any_work(toy, refused, flags, message):
    assert message in refused(toy("qwen3_moe"), *flags.split())


def test_a_checkpoint_that_fails_its_gate_is_not_split(toy, out, run):
    assert run("quantize", toy(), out, "--ranks", 2, "--validate", "--max-kl", 0, code=1).json["split"] is None
    assert not out.with_name("out-split").exists()
