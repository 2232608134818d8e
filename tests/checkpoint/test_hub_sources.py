"""Hub ids, through the real huggingface_hub and a mock of the Hub on loopback."""

import json
import os
import random
import re
import shutil
from collections import Counter
from contextlib import closing
from types import SimpleNamespace

import pytest

from mlaquant import quantize
from mlaquant.checkpoint.headers import read_header
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.shard_store import ShardStore, traffic
from mlaquant.models import split_layer
from mlaquant.quantization.scratch import estimate_streaming
from tests.helpers.releases import packed_config
from tests.helpers.source_hub import COMMIT, serving_source
from tests.helpers.toys import INDEX, files_of, json_of, shards_of


@pytest.fixture
def hub(source, tmp_path, monkeypatch, capfd):
    with serving_source(source, tmp_path, monkeypatch, capfd) as state:
        yield state


def test_a_hub_id_gives_the_same_output_as_its_folder(hub, source, tmp_path, out):
    hub.run("quantize", "org/toy@v1", out, "--calibration", "none", apart=True)
    quantize(source, tmp_path / "local")
    assert shards_of(out) == shards_of(tmp_path / "local") and "pytorch_model.bin" not in hub.fetched
    assert not (out / "tokenizer.json").is_symlink()
    assert json_of(out / "mlaquant.json")["source"]["commit"] == COMMIT


def test_an_adapter_is_refused_before_the_weights_are_downloaded(hub, out):
    hub.files["checkpoint-9/adapter_model.bin"] = b"pickle"
    for command in (["quantize", "org/toy@v1", out], ["plan", "org/toy@v1"]):
        assert "merge_and_unload" in hub.run(*command, code=2)
    assert set(hub.fetched) == {"config.json"}


def test_an_unsupported_model_is_refused_before_its_weights_are_downloaded(hub, out):
    hub.files["config.json"] = b'{"model_type": "llama"}'
    assert "'llama' is not supported" in hub.run("quantize", "org/toy@v1", out, code=2)
    assert set(hub.fetched) == {"config.json"}


def test_an_unknown_id_is_bad_input_and_a_failing_hub_is_not(hub, out):
    assert "'org/other' is not a folder here" in hub.run("quantize", "org/other", out, code=2)
    for hub.broken in ("config.json", "/tree/", "00002"):
        assert "HTTP 507" in hub.run("quantize", "org/toy@v1", out, code=3)
    hub.broken = None
    hub.run("quantize", "org/toy@v1", out)
    hub.broken = "/tree/"
    assert "Nothing to do" in hub.run("quantize", f"org/toy@{COMMIT}", out)


def test_a_download_that_cannot_fit_or_is_quantized_does_not_start(hub, out):
    hub.scale = 10**12
    assert "Too little disk" in hub.run("quantize", "org/toy@v1", out, code=3)
    hub.scale = 1
    declared = {"quantization_config": packed_config("pack-quantized", "int")}
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | declared).encode()
    hub.files[INDEX] = hub.files[INDEX].replace(b"o_proj.weight", b"o_proj.weight_scale")
    shutil.rmtree(out.parent / "home")
    assert "quantized already" in hub.run("quantize", "org/toy@v1", out, code=2)
    assert set(hub.fetched) == {"config.json", INDEX}


def test_check_reads_headers_and_scales_but_no_byte_of_a_weight(hub, source, out):
    quantize(source, out, method="rtn", layout="modelopt")
    tensors = {name: x for path in out.glob("*.safetensors") for name, x in read_header(path).items()}
    planted = {"model.layers.1.mlp.experts.2.up_proj.weight_scale_2": b"\0\0\0\x3f"}
    planted["model.layers.1.mlp.experts.3.down_proj.weight_scale"] = b"\x7f"
    for name, data in planted.items():
        with tensors[name].path.open("r+b") as file:
            file.seek(tensors[name].offset)
            file.write(data)
    hub.files.clear()
    hub.files.update(files_of(out))
    hub.files["tokenizer.json"] = hub.files["tokenizer.json"].decode().encode("utf-8-sig")

    printed = hub.run("check", "org/toy@v1", code=1)
    assert "[file-encoding] tokenizer.json" in printed
    assert re.findall(r"Error \[(.+?)]", printed) == ["scale-finite", "fused-scale"] and "Not checked" in printed
    served = [x for x in hub.served if x[0].endswith(".safetensors")]
    headers = sum(8 + int.from_bytes(data[:8], "little") for data in shards_of(out).values())
    scales = sum(x.nbytes for name, x in tensors.items() if "scale" in name)
    assert sum(stop - start for _, start, stop in served) == headers + scales
    for weight in (x for name, x in tensors.items() if "scale" not in name):
        ranges = [(start, stop) for file, start, stop in served if file == weight.path.name]
        assert all(stop <= weight.offset or start >= weight.offset + weight.nbytes for start, stop in ranges)


def test_check_stops_at_a_server_that_ignores_ranges(hub):
    hub.ranges = False
    assert "ignores range requests" in hub.run("check", "org/toy@v1", code=3)


@pytest.fixture
def deep(hub, toy, tmp_path):
    """A source of many shards on the Hub. The mock notes each download, and how many shards the disk then holds."""
    source = toy(num_hidden_layers=6, shard_size="400KB")
    hub.files.clear()
    hub.files.update(files_of(source))
    seen = SimpleNamespace(source=source, shards=sorted(shards_of(source)), downloads=Counter(), most=0, cuts=set())

    def drop(name, length):
        whole = length == len(hub.files[name])
        if name in seen.shards and whole:
            held = [x for _, _, names in os.walk(tmp_path / "out.mlaquant-work-shards") for x in names]
            seen.most = max(seen.most, sum(x.endswith((".safetensors", ".incomplete")) for x in held))
        if (name, whole) in seen.cuts:
            seen.cuts.remove((name, whole))
            return True
        seen.downloads[name] += whole and name in seen.shards
        return False

    hub.drop = drop
    return seen


def test_a_streamed_source_survives_dropped_connections_and_a_failing_hub(hub, deep, tmp_path, out):
    shards, cache = deep.shards, tmp_path / f"home/hub/models--org--toy/snapshots/{COMMIT}"
    cache.mkdir(parents=True)
    (cache / shards[3]).write_bytes(hub.files[shards[3]])
    deep.cuts = {(shards[1], True), (shards[2], False), (shards[-2], True)}
    real = hub.drop

    def break_later(name, length):
        hub.broken = shards[-3] if deep.downloads.total() else None
        return real(name, length)

    hub.drop = break_later
    assert "HTTP 507" in hub.run("quantize", "org/toy@v1", out, "--stream-source", code=3)
    finished = shards_of(out)
    hub.drop, hub.broken = real, None
    hub.run("quantize", "org/toy@v1", out, "--stream-source")

    quantize(deep.source, tmp_path / "local")
    assert len(finished) > 2 and shards_of(out) == shards_of(tmp_path / "local") and not deep.cuts
    assert not deep.downloads[shards[3]] and max(deep.downloads.values()) == 1 and deep.most <= len(shards) // 2
    assert shards_of(cache) == {shards[3]: hub.files[shards[3]]} and not list(tmp_path.glob("*work*"))


def test_guided_streams_each_shard_twice(hub, deep, data, tmp_path, out):
    flags = [x for key, value in data.items() for x in (f"--{key.replace('_', '-')}", str(value))]
    hub.run("quantize", "org/toy@v1", out, "--stream-source", "--device", "cpu", *flags)
    quantize(deep.source, tmp_path / "local", device="cpu", **data)
    assert shards_of(out) == shards_of(tmp_path / "local") and not list(tmp_path.glob("*work*"))
    assert max(deep.downloads.values()) == 2 and deep.most <= len(deep.shards) // 2

    sizes = Counter()
    for name, weight in open_checkpoint(locate(deep.source)).weights.items():
        sizes[split_layer(name)[0]] += weight.nbytes
    shard = sizes.total() // len(deep.shards) + 1
    estimate = estimate_streaming([sizes[layer] for layer in range(6)], sizes[None], shard, guided=True)
    downloaded = sum(count * len(hub.files[name]) for name, count in deep.downloads.items())
    assert estimate.downloaded_bytes == pytest.approx(downloaded, rel=0.15)


@pytest.mark.parametrize("way", ["sampled", "streamed"])
def test_the_models_own_text_streams_each_shard_once_more(hub, deep, tmp_path, out, way):
    flags = ["--calibration", "self", "--self-text", way, "--samples", 2, "--seq-len", 8, "--method", "gptq"]
    hub.run("quantize", "org/toy@v1", out, "--stream-source", "--device", "cpu", *flags)
    hub.run("quantize", deep.source, tmp_path / "local", "--device", "cpu", *flags)
    assert shards_of(out) == shards_of(tmp_path / "local") and not list(tmp_path.glob("*work*"))
    assert sorted(deep.downloads[x] for x in deep.shards)[-2] == 2 and deep.most <= len(deep.shards) // 2


def test_pruning_streams_each_shard_once_more(hub, deep, text, tmp_path, out):
    flags = ["--calibration", text, "--samples", 2, "--seq-len", 16, "--method", "rtn", "--prune", "25%"]
    hub.run("quantize", "org/toy@v1", out, "--stream-source", "--device", "cpu", *flags)
    hub.run("quantize", deep.source, tmp_path / "local", "--device", "cpu", *flags)
    assert shards_of(out) == shards_of(tmp_path / "local") and not list(tmp_path.glob("*work*"))
    assert sorted(deep.downloads[x] for x in deep.shards)[-2] == 2 and deep.most <= len(deep.shards) // 2


def test_streaming_checks_headers_first_and_needs_no_ranges(hub, deep, out, tmp_path):
    command, name = ["quantize", "org/toy@v1", out, "--stream-source"], deep.shards[5]
    whole, hub.files[name] = hub.files[name], hub.files[name][:-9]
    assert f"{name} on the Hub is cut short" in hub.run(*command, code=2)
    assert not deep.downloads.total() and not list(tmp_path.glob("*work*"))
    hub.files[name], hub.ranges = whole, False
    hub.run(*command, "--validate", "--eval-samples", "1", "--eval-seq-len", "32")
    assert deep.most <= len(deep.shards) // 2 and not list(tmp_path.glob("*work*"))


def test_a_folder_is_not_streamed_and_keeps_its_shards(source, out):
    before = files_of(source)
    quantize(source, out, stream_source=True)
    assert files_of(source) == before and (out / "config.json").exists()


@pytest.mark.parametrize("seed", range(5))
def test_any_read_finds_its_shard_and_a_kept_route_costs_what_was_predicted(tmp_path, seed):
    rng, fetched = random.Random(seed), []
    sizes = {tmp_path / str(i): rng.randint(1, 9) for i in range(12)}
    shards = {place: set(rng.sample(list(sizes), 2)) for place in range(8)}
    route = [*shards, *reversed(range(7))]

    def download(path):
        path.write_bytes(bytes(sizes[path]))
        fetched.append(sizes[path])

    def read(path):
        with store.reading(path):
            assert len(path.read_bytes()) == sizes[path]

    with closing(ShardStore(sizes, download)) as store:
        store.expect(route, shards)
        expected = traffic([shards[place] for place in route], sizes)
        for place in route:
            store.prefetch(place)
            for path in shards[place]:
                read(path)
            assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= expected.disk_bytes
        assert sum(fetched) == expected.downloaded_bytes
        store.expect([], shards)
        for path in rng.choices(list(sizes), k=40):
            read(path)
        assert len(list(tmp_path.iterdir())) <= 3
