"""Every command that writes a checkpoint mends it, keeps the user's edits, and ends as a clean run would."""

import os
import re
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import ModelCard

import mlaquant
from mlaquant import InputError, quantize
from mlaquant.checkpoint.headers import read_header
from mlaquant.checkpoint.side_files.card_edits import line_hashes, with_edits
from tests.helpers import toys
from tests.helpers.interrupting import flip_last_weight_bit, interrupt
from tests.helpers.toys import editing_json

CARD = "---\nlicense: mit\n---\n# Toy\n\nFirst.\n\nSecond.\n\nThird.\n"
COMMANDS = {
    "quantize": ("source", {"method": "rtn"}),
    "dequantize": ("made", {}),
    "rename": ("made", {"to": "deepseek_v3"}),
    "split": ("made", {"ranks": 2}),
    "merge": ("parts", {}),
}


@pytest.fixture(scope="module")
def inputs(toy, tmp_path_factory):
    root = tmp_path_factory.mktemp("again")
    (shutil.copytree(toy("glm4_moe_lite"), root / "source") / "README.md").write_text(CARD)
    quantize(root / "source", root / "made", method="rtn")
    mlaquant.split(root / "made", root / "parts", ranks=2)
    return root


@pytest.fixture
def job(request, inputs, tmp_path, out):
    name, options = COMMANDS[request.param]
    source = shutil.copytree(inputs / name, tmp_path / name)
    return SimpleNamespace(
        run=lambda output=out, **more: getattr(mlaquant, request.param)(source, output, **options | more),
        source=source / "rank-00" if name == "parts" else source,
        folder=out / "rank-01" if request.param == "split" else out,
    )


def files_of(folder):
    """Without the source's change times, which a hard link to it alters."""
    files = toys.files_of(folder)
    return files | {"mlaquant.json": re.sub(rb'"touched": "\w+"', b"", files["mlaquant.json"])}


def put(path, text):
    """As an editor does, and not through a hard link."""
    path.unlink()
    path.write_text(text)


def edit(path, old, new):
    assert old in path.read_text()
    put(path, path.read_text().replace(old, new, 1))


@pytest.mark.parametrize("job", COMMANDS, indirect=True)
def test_damage_is_mended_and_an_edit_is_replaced_only_when_asked(job, out):
    job.run()
    whole = files_of(out)
    put(job.folder / "tokenizer.json", '{"vers')
    put(job.folder / "model.safetensors.index.json", "")
    put(job.folder / "README.md", (job.folder / "README.md").read_text()[:9])
    put(max(job.folder.glob("*.safetensors")), "damaged")
    (job.folder / "tokenizer_config.json").unlink()
    assert not job.run().nothing_to_do and files_of(out) == whole

    edit(job.folder / "config.json", '"routed_scaling_factor"', '"was"')
    edited = files_of(out)
    with pytest.raises(InputError, match=r"config\.json has changed since it was written.*--overwrite"):
        job.run()
    assert files_of(out) == edited
    assert not job.run(overwrite=True).nothing_to_do and files_of(out) == whole
    assert job.run(overwrite=True).nothing_to_do


@pytest.mark.parametrize("job", COMMANDS, indirect=True)
def test_new_side_files_keep_the_shards_and_the_edits_to_the_card(job, out, tmp_path):
    job.run()
    shards = {path: path.stat().st_mtime_ns for path in out.rglob("*.safetensors")}
    edit(job.folder / "README.md", "First.", "Mine.")
    assert job.run().nothing_to_do
    edit(job.source / "README.md", "Third.", "Newer.")
    (job.source / "generation_config.json").unlink()
    (job.source / "chat_template.jinja").write_text("new")
    with pytest.raises(InputError, match=r"the source's README\.md \(and 2 more\) has changed"):
        job.run()
    job.run(overwrite=True)
    assert shards == {path: path.stat().st_mtime_ns for path in shards}
    job.run(clean := tmp_path / "clean")
    edit(clean / job.folder.relative_to(out) / "README.md", "First.", "Mine.")
    assert files_of(out) == files_of(clean)


@pytest.mark.parametrize("recorded", [True, False])
def test_another_recipe_changes_only_our_lines_of_the_card(inputs, out, tmp_path, recorded):
    def edits(folder):
        card = folder / "README.md"
        edit(card, "license: mit\n", "license: apache-2.0\nlanguage: [en]\n")
        edit(card, "## Serving", "My introduction.\n\n## Serving")
        edit(card, "Second.\n\n", "")
        put(card, card.read_text() + "\n## Citation\n")

    quantize(inputs / "source", out, method="rtn")
    edits(out)
    with editing_json(out / "mlaquant.json") as manifest:
        for key in () if recorded else ("card", "checksums", "libraries"):
            del manifest[key]
    interrupt(inputs / "source", out, "layer 0", format="int4", overwrite=True)
    quantize(inputs / "source", out, format="int4", overwrite=True)
    quantize(inputs / "source", tmp_path / "clean", format="int4")
    edits(tmp_path / "clean")
    assert files_of(out) == files_of(tmp_path / "clean")

    edit(out / "README.md", "tags:\n- mlaquant\n- int4\n- compressed-tensors\n", "tags: [mine, int4]\n")
    edit(out / "README.md", "# A checkpoint with INT4 weights", "# My model")
    (out / "README.md").write_text((out / "README.md").read_text(), "utf-16", newline="\r\n")
    quantize(inputs / "source", out, method="rtn", overwrite=True)
    card = ModelCard.load(out / "README.md")
    assert card.data.tags == ["mine", "mlaquant", "nvfp4", "modelopt"] and "int4" not in card.text.lower()
    assert "# My model" in card.text and "# A checkpoint" not in card.text and "My introduction." in card.text


def test_a_card_that_was_cut_short_is_whole_again_and_one_that_was_shortened_stays(inputs):
    card = (inputs / "made/README.md").read_text()
    for cut in range(0, card.index("<!-- /mlaquant:card -->"), 7):
        assert with_edits(card, card[:cut] + "\0" * (cut % 2), line_hashes(card)) == card, cut
    for shortened in (card.removesuffix("Third.\n"), card.removesuffix("\n\nThird.\n"), card[:50] + "\nMine."):
        assert with_edits(card, shortened, line_hashes(card)) == shortened


def test_stopped_after_the_last_shard_it_still_gets_the_card_of_a_clean_run(inputs, out):
    interrupt(inputs / "source", out, "layer 1", method="rtn")
    quantize(inputs / "source", out, method="rtn")
    assert (out / "README.md").read_text() == (inputs / "made/README.md").read_text()


@pytest.mark.parametrize(
    "method, step, name",
    [("gptq", "layer 0", "model.embed_tokens.weight"), ("guided", "layer 1", "model.layers.0.mlp.up_proj.weight")],
)
def test_a_layer_is_not_kept_if_weights_that_fed_it_have_changed(source, out, data, method, step, name):
    interrupt(source, out, step, method=method, **data)
    stored = next(x[name] for x in map(read_header, source.glob("*.safetensors")) if name in x)
    before, whole = stored.path.stat(), stored.path.read_bytes()

    def write(content):
        stored.path.write_bytes(content)
        os.utime(stored.path, ns=(before.st_atime_ns, before.st_mtime_ns))

    write(whole[: stored.offset] + bytes(8) + whole[stored.offset + 8 :])
    with pytest.raises(InputError, match="weights have changed"):
        quantize(source, out, method=method, **data)
    write(whole)
    assert quantize(source, out, method=method, **data).resumed_layers == 1


@pytest.mark.parametrize("job", ["split"], indirect=True)
def test_a_split_knows_its_source_by_content(job):
    job.run()
    max(job.source.glob("*.safetensors")).touch()
    assert job.run().nothing_to_do
    edit(job.source / "tokenizer_config.json", "{", "{ ")
    with pytest.raises(InputError, match=r"tokenizer_config\.json has changed"):
        job.run()
    flip_last_weight_bit(job.source)
    with pytest.raises(InputError, match="weights have changed"):
        job.run()


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("job", COMMANDS, indirect=True)
def test_a_job_resumes_on_the_smallest_disk_that_takes_a_clean_run(job, out, tmp_path, monkeypatch, links):
    def fail(*_, **__):
        raise OSError(28, "No space left on device")

    def used():
        return sum({x.stat().st_ino: x.stat().st_size for x in out.rglob("*") if x.is_file() and own(x)}.values())

    def own(path):
        return not any(path.samefile(x) for x in job.source.glob("*.safetensors"))

    if not links:
        monkeypatch.setattr(os, "link", fail)
    asked = []
    with monkeypatch.context() as patch:
        patch.setattr("mlaquant.checkpoint.files.require_room", lambda _, size, note: asked.append(size))
        job.run(tmp_path / "clean")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=asked[0] + 16 * 2**20 - used()))
    with monkeypatch.context() as patch, pytest.raises(mlaquant.ResourceError, match="No space"):
        patch.setattr("mlaquant.checkpoint.output.folder.OutputFolder.seal", fail)
        job.run()
    job.run()
    put(min(job.folder.glob("*.safetensors")), "x" * 9999)
    job.run()
    assert files_of(out) == files_of(tmp_path / "clean")
