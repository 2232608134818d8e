import json
import shutil

import pytest
import torch

from mlaquant import CheckFailed, InputError, quantize, validate
from mlaquant.eval.teacher_forced import layers
from mlaquant.layerwise import patches
from tests.helpers.oracles import decoded, sequences_of, token_kl, traced, whole_model, with_weights
from tests.helpers.toys import FAMILIES, add_mtp_layer, editing, editing_json, json_of

SMALL = {"samples": 2, "seq_len": 32}


@pytest.mark.parametrize("family", FAMILIES)
def test_every_figure_matches_a_plain_transformers_run(toy, out, text, family):
    source = toy(family, num_hidden_layers=3)
    quantize(source, out, scope="all", format="int4" if "glm" in family else "nvfp4a16")
    result = validate(out, source, text=text, samples=5, seq_len=48)

    ids = sequences_of(source, text, 5, 48)
    expected, expected_hidden, expected_routes = traced(whole_model(source), ids)
    logits, hidden, routes = traced(with_weights(whole_model(source), decoded(out)), ids)
    kl = token_kl(expected, logits)

    def perplexity(logits):
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten()).exp()

    figures = {
        "kl": kl.mean(),
        "kl_standard_error": kl.mean(1).std() / 5**0.5,
        "kl_median_window": kl.mean(1).median(),
        "kl_worst_window": kl.mean(1).max(),
        "worst_window": kl.mean(1).argmax(),
        "kl_p99_token": kl.flatten().sort().values[237],
        "top1_agreement": (expected.argmax(-1) == logits.argmax(-1)).float().mean(),
        "perplexity": perplexity(logits),
        "reference_perplexity": perplexity(expected),
    }
    for name, value in figures.items():
        assert getattr(result, name) == pytest.approx(float(value), rel=2e-3), name
    for index, layer in enumerate(result.layers):
        error = (hidden[index] - expected_hidden[index]).norm(dim=-1) / expected_hidden[index].norm(dim=-1)
        assert layer.relative_error == pytest.approx(float(error.square().mean().sqrt()), rel=1e-3)
        pairs = zip(routes[index].tolist(), expected_routes[index].tolist(), strict=True) if index in routes else []
        shared = [len({*a} & {*b}) / 2 for a, b in pairs]
        assert layer.router_agreement == (pytest.approx(sum(shared) / 240) if shared else None)
    assert len(result.layers) == 3 and not result.smoke_test and not result.warnings


def test_a_model_loses_nothing_against_itself(source, text):
    result = validate(add_mtp_layer(source), source, text=text, **SMALL)
    assert result.kl == 0 and result.top1_agreement == 1 and result.layers[1].router_agreement == 1


def test_chunk_sizes_do_not_change_the_result(toy, out, text, monkeypatch):
    quantize(toy(), out, scope="all", include=["lm_head"])
    whole = validate(out, toy(), text=text, samples=5, seq_len=48)
    for module, name, value in [
        (patches, "BATCH_TOKENS", 100),
        (layers, "PASS_TOKENS", 150),
        (layers, "LOGIT_TOKENS", 47),
    ]:
        monkeypatch.setattr(module, name, value)
    chunked = validate(out, toy(), text=text, samples=5, seq_len=48)
    assert (chunked.kl, chunked.perplexity) == pytest.approx((whole.kl, whole.perplexity), rel=1e-4)
    assert chunked.layers[1].router_agreement == pytest.approx(whole.layers[1].router_agreement)


def test_glm_flash_counts_dense_layers_as_the_engines_do(toy, tmp_path, text):
    listed = toy("glm4_moe_lite", num_hidden_layers=3, mlp_layer_types=["dense", "dense", "sparse"])
    counted = shutil.copytree(listed, tmp_path / "counted")
    with editing_json(counted / "config.json") as config:
        del config["mlp_layer_types"]
        config["first_k_dense_replace"] = 2
    assert validate(counted, listed, text=text, **SMALL).kl == 0


def test_the_gate_sets_the_exit_code(toy, out, run):
    kl = run("quantize", toy(), out, "--validate", "--max-kl", 0, code=1).json["validation"]["kl"]
    failed = run("validate", out, "--reference", toy(), "--max-kl", kl * 0.99, code=1)
    assert failed.json["kl"] == pytest.approx(kl) and not failed.json["passed"] and "above --max-kl" in failed.err
    passed = run("validate", out, "--reference", toy(), "--max-kl", kl * 1.01)
    assert passed.json["smoke_test"] and "Smoke test" in passed.err
    assert "--max-kl" in run("validate", out, "--reference", toy(), "--max-kl", "nan", code=2).err


def test_results_are_tied_to_the_files_they_were_measured_on(toy, out, text):
    def recorded():
        return [entry["result"]["kl"] for entry in json_of(out / "mlaquant.json")["validations"]]

    quantize(toy(), out)
    first, second = (validate(out, toy(), text=text, samples=count, seq_len=32).kl for count in (1, 2))
    assert recorded() == [first, second] and str(text.parent) not in (out / "mlaquant.json").read_text()
    with editing(out) as tensors:
        tensors["model.layers.1.mlp.experts.0.down_proj.weight_scale_2"] *= 3
    third = validate(out, toy(), text=text, **SMALL).kl
    assert recorded() == [third] and third > 2 * second


def test_faults_in_the_checkpoint_are_named(toy, out, text):
    quantize(toy(), out)
    stem = "model.layers.1.mlp.experts.0"
    with editing(out) as tensors:
        tensors[f"{stem}.up_proj.weight_scale_2"] *= 1.1
    result = validate(out, toy(), text=text, **SMALL)
    assert f"{stem}.gate_up_proj" in result.faults["weights"]
    with editing(out) as tensors:
        tensors[f"{stem}.up_proj.weight_scale"].view(torch.uint8).fill_(0x7F)
    with pytest.raises(CheckFailed, match="layer 1"):
        validate(out, toy(), text=text, **SMALL)
    with editing(out) as tensors:
        del tensors[f"{stem}.up_proj.weight_scale_2"]
    with pytest.raises(InputError, match=f"{stem}.up_proj is not a whole"):
        validate(out, toy(), text=text, **SMALL)


@pytest.mark.parametrize(
    "name, settings, words",
    [
        ("config.json", {"num_experts_per_tok": 5}, "'num_experts_per_tok' is 5"),
        ("config.json", {"n_group": 2, "topk_group": 3}, "'topk_group' is 3"),
        ("config.json", {"n_group": 3}, "'n_group' is 3, which does not divide the 4 experts"),
        ("config.json", {"n_group": 4}, "'n_group' is 4, but a group is scored by its two best"),
        ("tokenizer_config.json", {"model_max_length": "4096"}, "check tokenizer.json and tokenizer_config.json"),
    ],
)
def test_a_setting_that_fails_only_in_use_is_named(source, text, name, settings, words):
    with editing_json(source / name) as content:
        content |= settings
    with pytest.raises(InputError, match=words):
        validate(source, source, text=text, **SMALL)


def test_mla_has_a_key_for_each_head_whatever_the_config_says(toy, source, text):
    with editing_json(source / "config.json") as config:
        config["num_key_value_heads"] = 1
    assert validate(source, toy(), text=text, **SMALL).kl == 0


def test_a_report_is_not_written_under_a_json_name(toy, tmp_path):
    with pytest.raises(InputError, match="--json"):
        validate(toy(), toy(), report=tmp_path / "report.JSON")


def test_a_malformed_quantization_config_is_named(toy, out, text):
    quantize(toy(), out, method="rtn", format="int4")
    with editing_json(out / "config.json") as config:
        config["quantization_config"]["config_groups"]["group_0"]["weights"] = "int4"
    with pytest.raises(InputError, match=r"'quantization_config' .* is malformed"):
        validate(out, toy(), text=text, **SMALL)


def test_a_missing_norm_or_the_wrong_reference_is_refused(toy, source):
    with pytest.raises(InputError, match="'layers'"):
        validate(source, toy(num_hidden_layers=3))
    with editing(source) as tensors:
        del tensors["model.layers.1.input_layernorm.weight"]
    with pytest.raises(InputError, match=r"layers\.1\.input_layernorm"):
        validate(source, toy())


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_text_as_people_save_it(toy, out, text, tmp_path, encoding, newline):
    quantize(toy(), out)
    saved = tmp_path / "saved.txt"
    saved.write_text(text.read_text(), encoding, newline=newline)
    assert validate(out, toy(), text=saved, **SMALL) == validate(out, toy(), text=text, **SMALL)


def test_sequences_follow_the_text_and_the_model(toy, text, tmp_path):
    result = validate(toy(), toy(), text=text)
    assert (result.samples, result.seq_len) == (len(text.read_bytes()) // 512, 512)
    (tmp_path / "short.txt").write_text("twelve bytes")
    result = validate(toy(), toy(), text=tmp_path / "short.txt")
    assert (result.samples, result.seq_len, result.kl_standard_error) == (1, 12, None)


@pytest.mark.parametrize(
    "name, content, flags, words",
    [
        ("a.txt", b"x" * 100, ["--eval-samples", 4, "--eval-seq-len", 32], "100 tokens, or 3 sequences"),
        ("a.txt", b"", [], "0 tokens"),
        ("a.txt", "café ".encode("latin-1") * 9, [], "not UTF-8"),
        ("a.txt", b"x" * 2000, ["--eval-seq-len", 1000], "max_position_embeddings"),
        ("a.JSONL", b'{"text": 7}', [], "line 1 has a number"),
        ("absent.txt", None, [], "absent.txt"),
    ],
)
def test_a_bad_text_stops_the_job_before_any_work(toy, tmp_path, refused, name, content, flags, words):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    assert words in refused(toy(), "--validate", "--eval-text", tmp_path / name, *flags)


def test_a_config_cannot_choose_kernels_and_a_bad_one_is_named(toy, source, text):
    with editing_json(source / "config.json") as config:
        config |= {"_attn_implementation_internal": "no-such-kernel", "experts_implementation": "no-such-kernel"}
    assert validate(source, toy(), text=text, **SMALL).kl == 0
    with editing_json(source / "config.json") as config:
        config["hidden_act"] = "wobble"
    with pytest.raises(InputError, match=r"config\.json.*wobble"):
        validate(source, toy(), text=text, **SMALL)


def test_a_source_without_a_tokenizer(source, refused):
    for path in source.glob("tokenizer*"):
        path.unlink()
    assert "has no tokenizer" in refused(source, "--validate")


def test_a_checkpoints_code_runs_only_when_trusted(toy, tmp_path, run, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    source, mark = shutil.copytree(toy("kimi_k2"), tmp_path / "kimi"), tmp_path / "ran"
    (source / "modeling_own.py").write_text("raise SystemExit(9)")
    (source / "tokenization_own.py").write_text(f"""
from transformers import PreTrainedTokenizer
open({str(mark)!r}, "w").close()
class Own(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {{chr(i): i for i in range(128)}}
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token) % 128
""")
    with editing_json(source / "config.json") as config:
        config["auto_map"] = {"AutoConfig": "modeling_own.Config", "AutoModelForCausalLM": "modeling_own.Model"}
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["tokenization_own.Own", None]}}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    command = ["validate", source, "--reference", source, "--samples", 1]
    (source / "tokenizer.json").unlink()
    assert "--trust-remote-code" in run(*command, code=2).err and not mark.exists()
    assert run(*command, "--trust-remote-code").json["kl"] == 0 and mark.exists()


def test_lost_attention_sinks_are_detected(toy, tmp_path):
    """Even attention averages a window's later tokens away, and an MLP squares what is left: only the first is huge."""
    source = shutil.copytree(toy(rms_norm_eps=1e4, num_hidden_layers=3), tmp_path / "source")
    with editing(source) as tensors:
        tensors["model.layers.0.self_attn.q_b_proj.weight"].zero_()
        tensors["model.layers.0.self_attn.o_proj.weight"] *= 3e6
        tensors["model.layers.0.mlp.down_proj.weight"] *= 1e7
    (text := tmp_path / "text.txt").write_text("".join(map(chr, torch.randint(33, 127, (900,)).tolist())))
    broken = shutil.copytree(source, tmp_path / "broken")
    with editing(broken) as tensors:
        tensors["model.embed_tokens.weight"][:20] /= 10

    sound, result = (validate(x, source, text=text, samples=4, seq_len=200) for x in (source, broken))
    assert (sound.sink_layer, sound.lost_sinks, sound.warnings) == (0, 0, [])
    assert result.lost_sinks == pytest.approx(20 / 94, abs=0.06) and "--method guided" in result.warnings[0]
    assert validate(toy(), toy(), text=text, samples=4, seq_len=200).lost_sinks is None
