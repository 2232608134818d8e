"""A job on one of our own outputs does not give its damage new checksums."""

import shutil

import pytest

import mlaquant
from mlaquant import InputError
from mlaquant.engines.check.side_files import manifest_faults
from tests.helpers.source_hub import serving_source
from tests.helpers.toys import editing_json, files_of, shards_of

JOBS = {
    "rename": {"to": "deepseek_v3"},
    "split": {"ranks": 2},
    "dequantize": {"device": "cpu"},
    "quantize": {"format": "int4", "method": "rtn", "device": "cpu"},
}


@pytest.fixture(scope="module")
def made(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded") / "int4"
    mlaquant.quantize(toy("glm4_moe_lite"), folder, **JOBS["quantize"])
    return folder


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made, tmp_path / "checkpoint")


def flip_a_bit(folder):
    """In the last tensor, where no header and no test of finite values sees it."""
    shard = sorted(folder.glob("*.safetensors"))[0]
    data = bytearray(shard.read_bytes())
    data[-2] ^= 1
    shard.unlink()  # it may be a link
    shard.write_bytes(data)
    return shard.name


@pytest.mark.parametrize("job", JOBS)
def test_a_damaged_source_is_refused_and_the_earlier_output_stays(job, made, folder, toy, out):
    mlaquant.quantize(toy(), out, **JOBS["quantize"])
    run, before = getattr(mlaquant, job), files_of(out)
    with pytest.raises(InputError, match=f"{flip_a_bit(folder)} does not match its checksum"):
        run(folder, out, overwrite=True, **JOBS[job])
    shutil.copytree(made, folder, dirs_exist_ok=True)
    (folder / "tokenizer.json").write_bytes((made / "tokenizer.json").read_bytes()[:100])
    with pytest.raises(InputError, match=r"tokenizer\.json does not match its checksum"):
        run(folder, out, overwrite=True, **JOBS[job])
    assert files_of(out) == before

    shutil.copytree(made, folder, dirs_exist_ok=True)
    run(folder, out, overwrite=True, **JOBS[job])
    assert not list(manifest_faults(out))


def test_without_its_manifest_a_changed_source_is_taken_as_it_is(folder, out):
    flip_a_bit(folder)
    (folder / "mlaquant.json").write_text("{")
    with pytest.raises(InputError, match="remove it to take the files as they are"):
        mlaquant.dequantize(folder, out)
    (folder / "mlaquant.json").unlink()
    mlaquant.rename(folder, out, **JOBS["rename"])
    assert shards_of(out) == shards_of(folder)


def test_an_edited_or_lost_file_stays_unverified_through_every_job(folder, tmp_path):
    with editing_json(folder / "tokenizer_config.json") as config:
        config["model_max_length"] = 7
    (folder / "generation_config.json").unlink()
    renamed, parts, merged, plain = (tmp_path / name for name in "abcd")
    mlaquant.rename(folder, renamed, **JOBS["rename"])
    mlaquant.split(renamed, parts, ranks=2)
    with editing_json(parts / "rank-00/config.json") as config:
        config["rms_norm_eps"] = 0.1
    mlaquant.merge(parts, merged)
    mlaquant.dequantize(merged, plain)
    assert [x.subject for x in manifest_faults(renamed)] == ["generation_config.json", "tokenizer_config.json"]
    assert [x.subject for x in manifest_faults(plain)][:2] == ["config.json", "generation_config.json"]
    assert mlaquant.dequantize(merged, plain).nothing_to_do and len(list(manifest_faults(plain))) == 3


def test_a_ranks_folder_is_verified_without_the_rest_of_its_split(folder, tmp_path, out):
    mlaquant.split(folder, tmp_path / "parts", ranks=2, all_experts=True)
    alone = shutil.copytree(tmp_path / "parts/rank-01", tmp_path / "alone")
    with pytest.raises(InputError, match=f"{flip_a_bit(alone)} does not match its checksum"):
        mlaquant.dequantize(alone, out)


@pytest.mark.parametrize("flags", [[], ["--stream-source"]])
def test_a_source_on_the_hub_is_verified(folder, out, tmp_path, monkeypatch, capfd, flags):
    shard = flip_a_bit(folder)
    with serving_source(folder, tmp_path, monkeypatch, capfd) as hub:
        printed = hub.run("quantize", "org/toy@v1", out, "--format", "int4", "--device", "cpu", *flags, code=2)
    assert shard in printed and "does not match its checksum" in printed and not (out / "config.json").exists()
