"""A planted fault for every rule of `check`."""

import shutil
from dataclasses import dataclass, field

import pytest
import torch
from safetensors.torch import load_file, save_file

from mlaquant import check, quantize, split
from mlaquant.engines.findings import RULES
from tests.helpers.toys import INDEX, add_mtp_layer, editing, editing_json, json_of

L0, L1, L2 = (f"model.layers.{layer}." for layer in range(3))
EXPERTS = f"{L1}mlp.experts"
GATE, UP, DOWN = (f"{EXPERTS}.2.{x}_proj" for x in ("gate", "up", "down"))
SIDE, BIAS = "hf_quant_config.json", f"{L1}mlp.gate.e_score_correction_bias"
RELEASED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
ABSENT = object()
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 7847652\n"
BASES = {
    "modelopt": {"layout": "modelopt", "scope": "all"},
    "ct": {"layout": "compressed-tensors"},
    "int4": {"format": "int4"},
    "int4-128": {"format": "int4", "group_size": 128},
    "fp8-rest": {"format": "int4", "rest": "fp8"},
    "kv_b": {"include": ["*kv_b_proj"]},
    "mtp": {"layout": "modelopt", "quantize_mtp": True},
    "shared": {"scope": "mlp", "exclude": ["*.experts"]},
}


@pytest.fixture(scope="module")
def base(toy, tmp_path_factory):
    """A function that gives a sound checkpoint, made once: DeepSeek-V3 with an MTP layer."""
    root = tmp_path_factory.mktemp("sound")
    plain = add_mtp_layer(shutil.copytree(toy(), root / "plain"))
    config(**RELEASED)(plain)
    tensor(BIAS, torch.Tensor.float)(plain)
    tensor(BIAS.replace(L1, L2), torch.Tensor.float)(plain)

    def get(name):
        if not (folder := root / name).exists():
            if name == "split":
                split(get("modelopt"), folder, ranks=2, ranks_per_node=1)
            elif name == "fp8":
                to_deepseek_fp8(shutil.copytree(plain, folder))
            elif name == "w4a4":
                add_input_scales(shutil.copytree(get("modelopt"), folder))
            else:
                quantize(plain, folder, method="rtn", **BASES[name])
        return folder

    return get


def to_deepseek_fp8(folder):
    with editing(folder) as tensors:
        for name in [n for n in tensors if "_proj" in n and "eh_proj" not in n]:
            tensors[f"{name}_scale_inv"] = torch.rand([-(-size // 128) for size in tensors[name].shape]) + 0.01
            tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config(quantization_config=declared)(folder)


def add_input_scales(folder):
    with editing(folder) as tensors:
        tensors |= {n.replace("weight_scale_2", "input_scale"): torch.tensor(0.01) for n in tensors if "scale_2" in n}
    declare(quant_algo="NVFP4", config_groups=ABSENT)(folder)


def update(mapping, changes):
    for key, value in changes.items():
        if value is ABSENT:
            mapping.pop(key, None)
        else:
            mapping[key] = value(mapping[key]) if callable(value) else value


def keys(file, *path, **changes):
    def plant(folder):
        with editing_json(folder / file) as data:
            for key in path:
                data = data[key]
            update(data, changes)

    return plant


def config(**changes):
    return keys("config.json", **changes)


def declare(**changes):
    """In both of modelopt's configs."""

    def plant(folder):
        keys("config.json", "quantization_config", **changes)(folder)
        if (folder / SIDE).exists():
            renamed = {key.replace("ignore", "exclude_modules"): value for key, value in changes.items()}
            keys(SIDE, "quantization", **renamed)(folder)

    return plant


def group(**changes):
    return keys("config.json", "quantization_config", "config_groups", "group_0", **changes)


def ignore(*added, without="\0"):
    return declare(ignore=lambda patterns: [x for x in patterns if without not in x] + list(added))


def tensor(name, change):
    def plant(folder):
        with editing(folder) as tensors:
            update(tensors, {name: change})

    return plant


def drop(prefix):
    def plant(folder):
        with editing(folder) as tensors:
            update(tensors, {name: ABSENT for name in tensors if name.startswith(prefix)})

    return plant


def last_byte(name, value):
    def change(x):
        x.view(torch.uint8)[-1, -1] = value
        return x

    return tensor(name, change)


def file(name, change):
    def plant(folder):
        path = folder / (json_of(folder / INDEX)["weight_map"][name] if name.endswith(".weight") else name)
        path.unlink() if change is ABSENT else path.write_bytes(change(path.read_bytes()))

    return plant


def both(*plants):
    return lambda folder: [plant(folder) for plant in plants]


def old_shard(folder):
    save_file({f"{UP}.weight": torch.zeros(1)}, folder / "old.safetensors")


def wrong_shard(folder):
    with editing_json(folder / INDEX) as index:
        index["weight_map"][f"{UP}.weight"] = index["weight_map"]["model.embed_tokens.weight"]


def fp8_router(folder):
    tensor(f"{L1}mlp.gate.weight", lambda x: x.to(torch.float8_e4m3fn))(folder)
    tensor(f"{L1}mlp.gate.weight_scale_inv", torch.ones(1, 1))(folder)


def lose_an_expert_of_rank_1(folder):
    for path in (folder / "rank-01").glob("*.safetensors"):
        if f"{UP}.weight" in (tensors := load_file(path)):
            path.unlink()
            save_file({n: x for n, x in tensors.items() if n != f"{UP}.weight"}, path)


@dataclass
class Case:
    rule: str
    subject: str
    base: str
    plant: object = both()
    severity: str = "error"
    options: dict = field(default_factory=dict)
    also: tuple = ()
    """Other rules that the fault rightly trips."""


def warning(*arguments, **more):
    return Case(*arguments, severity="warning", **more)


def on(engine, *arguments, also=(), severity="error", **options):
    return Case(*arguments, options={"engine": engine} | options, also=also, severity=severity)


KV, K_SCALE = declare(kv_cache_quant_algo="FP8"), f"{L0}self_attn.k_proj.k_scale"
NO_INLINE = config(quantization_config=ABSENT)
CASES = [
    Case("config-invalid", "config.json", "modelopt", file("config.json", lambda data: data[:-9])),
    Case("config-invalid", "config.json", "modelopt", file("config.json", ABSENT)),
    Case("config-invalid", "config.json", "int4", config(hidden_size="128")),
    Case("index-invalid", INDEX, "int4", file(INDEX, lambda _: b"[]")),
    Case("index-invalid", INDEX, "int4", keys(INDEX, "weight_map", x="../other.safetensors")),
    warning("index-invalid", INDEX, "int4", file(INDEX, ABSENT)),
    warning("file-encoding", "config.json", "int4", file("config.json", lambda x: x.decode().encode("utf-8-sig"))),
    warning("file-encoding", "tokenizer.json", "int4", file("tokenizer.json", lambda x: x.decode().encode("utf-16"))),
    on("vllm", "file-encoding", "config.json", "int4", file("config.json", lambda x: x.decode().encode("utf-16"))),
    warning("tokenizer-missing", "tokenizer.json", "int4", file("tokenizer.json", ABSENT)),
    warning("tokenizer-missing", "tokenizer.json", "int4", file("tokenizer.json", lambda _: b"")),
    warning("tokenizer-missing", "tokenizer.json", "int4", file("tokenizer.json", lambda _: LFS_POINTER)),
    Case("index-mismatch", f"{UP}.weight", "modelopt", wrong_shard),
    Case("shard-missing", ".safetensors", "modelopt", file(f"{UP}.weight", ABSENT)),
    Case("shard-damaged", ".safetensors", "modelopt", file(f"{UP}.weight", lambda data: data[:-1])),
    Case("shard-damaged", ".safetensors", "modelopt", file(f"{UP}.weight", lambda _: LFS_POINTER)),
    Case("shard-damaged", ".safetensors", "modelopt", file(f"{UP}.weight", lambda x: x.replace(b"U8", b"I4", 1))),
    Case("shard-damaged", ".safetensors", "modelopt", file(f"{UP}.weight", lambda x: x.replace(b"shape", b"sizes"))),
    Case("shard-damaged", ".safetensors", "modelopt", file(f"{UP}.weight", lambda x: x.replace(b"F32", b"F16", 1))),
    warning("adapter-unmerged", "adapter_model", "int4", lambda x: (x / "adapter_model.bin").touch()),
    Case(
        "tensor-names", "module.", "int4", both(tensor("module.model.norm.weight", torch.ones(128)), drop("model.norm"))
    ),
    Case("config-stale", "'num_local_experts'", "int4", config(num_local_experts=256)),
    warning("head-tied", "lm_head.weight", "int4", both(config(tie_word_embeddings=True), drop("lm_head"))),
    warning("shard-unlisted", "old.safetensors", "modelopt", old_shard),
    Case(
        "tensor-duplicate",
        f"{UP}.weight",
        "modelopt",
        both(old_shard, file(INDEX, ABSENT)),
        also=("index-invalid", "matrix-malformed"),
    ),
    Case("split-coverage", ".safetensors", "split", lose_an_expert_of_rank_1, also=("expert-missing",)),
    Case("split-coverage", "broken", "split", file("mlaquant-split.json", lambda _: b"{}")),
    Case("split-placement", "--ep 3", "split", options={"ep": 3}, also=("tensor-parallel",)),
    on("transformers", "split-placement", "placement", "split", also=("transformers",)),
    on("vllm", "family-class", "model_type", "modelopt", config(mlaquant_family={"attention": "mla"})),
    warning("family-unknown", "model_type", "modelopt", config(model_type="llama")),
    on("vllm", "family-unknown", "model_type", "modelopt", config(model_type="llama")),
    warning("format-unknown", "quantization_config", "int4", declare(quant_method="awq")),
    warning("format-unknown", "quantization_config", "int4", group(weights=lambda x: x | {"num_bits": 7})),
    on("sglang", "config-architectures", "architectures", "int4", config(architectures=ABSENT)),
    warning("config-architectures", "architectures", "int4", config(architectures=["Glm4MoeForCausalLM"])),
    Case("config-layer-freq", "moe_layer_freq", "int4", config(moe_layer_freq=[0, 1])),
    warning("config-routing", "scoring_func", "int4", config(scoring_func=ABSENT)),
    Case("config-routing", "num_experts_per_tok", "int4", config(num_experts_per_tok=5)),
    on("sglang", "config-routing", "n_group", "int4", config(n_group=3)),
    warning("config-pad-token", "pad_token_id", "int4", config(pad_token_id=ABSENT)),
    warning("config-rope", "rope_scaling", "int4", config(rope_scaling={"type": "yarn", "factor": 4})),
    warning("config-rope", "rope_theta", "int4", config(rope_theta=5)),
    on("vllm", "config-rope", "rope_interleave", "int4", config(rope_interleave=False)),
    on("vllm", "config-sparse-attention", "index_topk", "int4", config(index_topk=None)),
    Case("quant-config", "quantization_config", "int4", ignore("re:(")),
    Case("quant-config", "quantization_config", "int4", ignore("re:a{9999999999}")),
    Case("quant-config", "quantization_config", "int4", config(quantization_config="int4")),
    Case("quant-config", "quantization_config", "modelopt", declare(quant_algo="MIXED_PRECISION")),
    on("sglang", "quant-config", "format", "int4", declare(format="mixed-precision")),
    warning("modelopt-configs", "quant_algo", "modelopt", keys(SIDE, "quantization", quant_algo="NVFP4")),
    warning("modelopt-configs", "exclude_modules", "modelopt", keys(SIDE, "quantization", exclude_modules=[])),
    on("vllm", "modelopt-configs", "quant_algo", "modelopt", NO_INLINE),
    on("vllm", "modelopt-configs", "group_size", "w4a4", both(declare(group_size=ABSENT), NO_INLINE)),
    Case("layer-kind", f"{L0}mlp", "int4", config(first_k_dense_replace=0)),
    on("transformers", "layer-kind", "mlp_layer_types[1]", "int4", config(mlp_layer_types=["dense", "dense"])),
    Case("tensor-missing", f"{L0}self_attn.kv_a_layernorm", "int4", drop(f"{L0}self_attn.kv_a_layernorm")),
    Case("tensor-missing", BIAS, "int4", drop(BIAS)),
    Case("tensor-missing", f"{L0}*", "int4", drop(L0)),
    Case("tensor-missing", "indexer", "int4", config(index_topk=16)),
    Case("tensor-missing", "num_hidden_layers", "plain", config(num_hidden_layers=10**12)),
    Case("expert-missing", GATE, "int4", drop(f"{EXPERTS}.2.")),
    Case("expert-missing", UP, "modelopt", tensor(f"{UP}.weight", ABSENT)),
    Case("tensor-unexpected", f"{EXPERTS}.3.", "int4", config(n_routed_experts=3), also=("tensor-shape",)),
    warning("tensor-unexpected", f"{L1}adapter", "int4", tensor(f"{L1}adapter.weight", torch.ones(2, 2))),
    Case("tensor-shape", f"{L0}mlp.up_proj", "int4", tensor(f"{L0}mlp.up_proj.weight", lambda x: x.T)),
    Case("tensor-shape", f"{UP}.weight_shape", "int4", tensor(f"{UP}.weight_shape", torch.tensor([128, 64]))),
    Case("tensor-dtype", "lm_head", "int4", tensor("lm_head.weight", lambda x: x.to(torch.int8))),
    Case("tensor-dtype", f"{UP}.input_scale", "w4a4", tensor(f"{UP}.input_scale", torch.ones(2))),
    warning("tensor-dtype", BIAS, "int4", tensor(BIAS, torch.Tensor.bfloat16)),
    on("ktransformers", "tensor-dtype", UP, "int4", tensor(f"{UP}.weight_scale", torch.Tensor.half)),
    Case("matrix-malformed", UP, "modelopt", drop(f"{UP}.weight_scale_2")),
    Case("matrix-malformed", UP, "ct", tensor(f"{UP}.weight_scale", torch.Tensor.bfloat16)),
    Case("matrix-malformed", UP, "fp8", drop(f"{UP}.weight_scale_inv")),
    Case("matrix-malformed", UP, "fp8", tensor(f"{UP}.weight", lambda x: x[:0])),
    warning("mtp-missing", L2, "int4", drop(L2)),
    on("vllm", "mtp-undeclared", L2, "int4", config(num_nextn_predict_layers=0)),
    Case("fused-format", UP, "int4", both(drop(UP), tensor(f"{UP}.weight", torch.ones(128, 128)))),
    Case("never-quantized", f"{L1}mlp.gate", "fp8", fp8_router),
    Case("ignore-list", "kv_b_proj", "modelopt", ignore(without="kv_b_proj")),
    Case("ignore-list", EXPERTS, "int4", ignore("re:.*experts.*")),
    Case("ignore-list", EXPERTS, "int4", NO_INLINE),
    Case("ignore-list", "self_attn", "modelopt", ignore(f"{L0}self_attn.kv_a_proj_with_mqa")),
    Case("ignore-list", EXPERTS, "int4", ignore(f"{EXPERTS}.0.up_proj")),
    Case("ignore-list", EXPERTS, "int4", group(targets=["re:.*self_attn.*"])),
    on("vllm", "ignore-list", f"{L0}mlp.gate_proj", "modelopt", ignore(f"{L0}mlp.gate")),
    on("vllm", "ignore-list", EXPERTS, "modelopt", ignore(f"{EXPERTS}.1.up_proj")),
    on("sglang", "ignore-list", f"{L0}self_attn.q_b_proj", "modelopt", ignore(f"{L2}self_attn.q_b_proj")),
    on("sglang", "ignore-list", "o_proj", "int4", both(group(targets=["re:.*experts.*"]), ignore(without="o_proj"))),
    on("sglang", "ignore-list", f"{L0}mlp.gate_proj", "int4", both(ignore(without="gate_up"), ignore(without=".up_"))),
    on("vllm", "mtp-ignore", L2, "modelopt", ignore(without=L2)),
    on("sglang", "mtp-ignore", L2, "int4", ignore(without="decoder")),
    Case("format-mismatch", EXPERTS, "int4", group(weights=lambda x: x | {"group_size": 64})),
    Case("format-mismatch", EXPERTS, "int4", group(weights=lambda x: x | {"symmetric": False})),
    Case("format-mismatch", "", "fp8", declare(weight_block_size=None)),
    Case("input-scale", f"{DOWN}.input_scale", "w4a4", drop(f"{DOWN}.input_scale")),
    warning("input-scale", f"{DOWN}.input_scale", "modelopt", tensor(f"{DOWN}.input_scale", torch.ones(()))),
    warning("kv-scale", K_SCALE, "modelopt", both(KV, tensor(K_SCALE, torch.tensor(0.03)))),
    Case("scale-finite", f"{UP}.weight_scale", "ct", last_byte(f"{UP}.weight_scale", 0xFF)),
    Case("scale-finite", f"{UP}.weight_scale", "int4", tensor(f"{UP}.weight_scale", lambda x: x / 0)),
    Case("scale-finite", f"{UP}.weight_scale_2", "modelopt", tensor(f"{UP}.weight_scale_2", lambda x: x * 0 / 0)),
    Case("scale-range", f"{DOWN}.input_scale", "w4a4", tensor(f"{DOWN}.input_scale", torch.zeros(()))),
    Case("scale-range", f"{UP}.weight_scale", "ct", last_byte(f"{UP}.weight_scale", 0xB8)),
    Case("scale-range", DOWN, "ct", tensor(f"{DOWN}.weight_global_scale", torch.reciprocal)),
    warning("scale-range", f"{UP}.weight_scale", "int4", tensor(f"{UP}.weight_scale", torch.zeros_like)),
    warning("scale-subnormal", f"{UP}.weight_scale", "modelopt", last_byte(f"{UP}.weight_scale", 0x07)),
    Case("fused-scale", GATE, "ct", tensor(f"{UP}.weight_global_scale", lambda x: x * 10)),
    Case("fused-scale", "input_scale", "w4a4", tensor(f"{UP}.input_scale", lambda x: x * 2)),
    Case("fused-scale", "_a_proj", "modelopt", tensor(f"{L0}self_attn.q_a_proj.weight_scale_2", lambda x: x * 1.0001)),
    Case("weight-finite", "model.norm", "int4", tensor("model.norm.weight", lambda x: x / 0)),
    warning("head-tied", "lm_head.weight", "int4", config(tie_word_embeddings=True)),
    Case("weight-finite", UP, "fp8", last_byte(f"{UP}.weight", 0x7F)),
    Case("tensor-parallel", "num_attention_heads", "plain", options={"tp": 3}),
    Case("tensor-parallel", "down_proj", "int4-128", options={"tp": 2}),
    on("sglang", "expert-parallel", "--ep", "int4", severity="warning", ep=8),
    on("vllm", "expert-parallel", "--ep", "int4", tp=4, ep=2),
    on("vllm", "eplb", "--eplb", "ct", eplb=True),
    on("sglang", "moe-kernel", "moe_intermediate_size", "ct", tp=4),
    on("sglang", "shared-experts", "shared_experts", "shared", severity="warning"),
    on("sglang", "absorbed-attention", "kv_b_proj", "kv_b"),
    Case("fp8-blocks", "_proj", "fp8", options={"tp": 2}),
    on("transformers", "kv-cache", "k_scale", "int4", declare(kv_cache_scheme={"type": "float", "num_bits": 8})),
    on("sglang", "mtp-quantized", L2, "mtp"),
    on("ktransformers", "ktransformers", "quantization_config", "ct"),
    on("transformers", "transformers", "quant_method", "modelopt"),
    on("llama.cpp", "llama.cpp", "_proj", "kv_b"),
]


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.base}")
def test_a_planted_fault_is_named_and_causes_no_other_error(base, tmp_path, case):
    case.plant(folder := shutil.copytree(base(case.base), tmp_path / "broken"))
    result = check(folder, sample=0, **case.options)
    found = [x for x in result.findings if (x.rule, x.severity) == (case.rule, case.severity)]
    assert any(case.subject in subject for x in found for subject in x.examples), result.findings
    assert all(x.engines and x.effect and x.fix for x in found)
    errors = {x.rule for x in result.findings if x.severity == "error"}
    assert errors <= {case.rule, *case.also} and result.passed == (case.severity == "warning")


@pytest.mark.parametrize("name", ["plain", "modelopt", "ct", "int4", "fp8", "fp8-rest", "w4a4"])
def test_before_planting_the_servers_have_nothing_but_advice(base, name):
    result = check(base(name), engine=["vllm", "sglang"], sample=0)
    assert result.passed and {x.rule for x in result.findings} <= {"moe-kernel", "fp8-blocks"}


@pytest.mark.parametrize(
    "family, name", [("glm4_moe", "k_proj.bias"), ("glm4_moe", "q_norm.weight"), ("qwen3_moe", "k_norm.weight")]
)
def test_attention_needs_its_biases_and_its_heads_norms(toy, tmp_path, family, name):
    assert check(toy(family), sample=0).passed
    drop(name := f"{L1}self_attn.{name}")(shutil.copytree(toy(family), tmp_path / "x"))
    [error] = [x for x in check(tmp_path / "x", sample=0).findings if x.severity == "error"]
    assert (error.rule, error.subject) == ("tensor-missing", name)


def test_a_tied_head_may_be_stored_as_a_copy_of_the_embedding(base, tmp_path):
    config(tie_word_embeddings=True)(folder := shutil.copytree(base("int4"), tmp_path / "x"))
    with editing(folder) as tensors:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert check(folder, sample=0).findings == check(base("int4"), sample=0).findings


def test_a_regex_that_reaches_a_fused_name_ignores_the_whole_of_it(base, tmp_path):
    both(ignore(without=f"{L0}mlp"), ignore(rf"re:{L0}mlp\.(gate|down)"))(shutil.copytree(base("int4"), tmp_path / "x"))
    assert check(tmp_path / "x", engine=["vllm", "sglang"]).passed


def test_a_hole_in_the_sampled_codes_is_found(base, tmp_path):
    assert [check(base("int4"), sample=count).decoded for count in (0, 3)] == [0, 3]
    with editing(folder := shutil.copytree(base("int4"), tmp_path / "holed")) as tensors:
        tensors[f"{UP}.weight_packed"].zero_()
    assert [x.subject for x in check(folder, sample=100).findings if x.rule == "weight-zero"] == [f"{UP}.weight_packed"]
    assert "weight-zero" not in [x.rule for x in check(base("int4"), sample=100).findings]


def test_every_rule_has_a_planted_fault():
    assert {case.rule for case in CASES} | {"weight-zero", "file-changed"} == set(RULES)


def test_all_faults_are_reported_and_repeats_are_folded(base, tmp_path, run):
    folder = shutil.copytree(base("int4"), tmp_path / "broken")
    both(drop(f"{EXPERTS}.1."), drop(f"{EXPERTS}.3."), config(moe_layer_freq=[1], index_topk=None))(folder)
    printed = run("check", folder, code=1)
    graded = [(x["rule"], x["severity"], x["count"]) for x in printed.json["findings"]]
    assert graded == [
        ("config-layer-freq", "error", 1),
        ("expert-missing", "error", 6),
        ("config-sparse-attention", "warning", 1),
    ]
    assert f"Error [expert-missing] {EXPERTS}.1.gate_proj.weight (and 5 more)" in printed.err
    assert "failed: 2 errors, 1 warning" in printed.err


def test_the_engine_decides_between_a_warning_and_an_error(base, run):
    flags, others = ["check", base("kv_b"), "--sample", 0], ["sglang", "ktransformers", "transformers", "llama.cpp"]
    assert run(*flags).json["engines"] == {"vllm": True} | dict.fromkeys(others, False)
    assert run(*flags, "--engine", "VLLM").json["findings"] == []
    assert run(*flags, "--engine", "vllm", "--engine", "sglang", code=1).json["errors"] == 1


def test_a_split_passes_whole_and_by_rank_but_not_without_its_manifest(base, tmp_path):
    root = base("split")
    assert check(root, sample=0).tensors == check(base("modelopt"), sample=0).tensors
    assert all(check(folder, sample=0).passed for folder in (root, root / "rank-00", root / "rank-01"))
    bare = shutil.copytree(root / "rank-00", tmp_path / "bare", ignore=shutil.ignore_patterns("mlaquant-split.json"))
    [error] = [x for x in check(bare, sample=0).findings if x.severity == "error"]
    assert (error.rule, error.count) == ("expert-missing", 6)


def test_check_and_split_agree_on_which_engines_load_a_placement(base, tmp_path):
    made = split(base("int4"), tmp_path / "parts", ranks=2, ranks_per_node=1, placement="round-robin")
    loads = {engine: launch.loads is not False for engine, launch in made.engines.items()}
    result = check(made.output, sample=0)
    assert result.passed and result.engines == loads and loads["sglang"] and not loads["vllm"]
    assert not check(tmp_path / "parts" / "rank-01", engine="vllm", sample=0).passed
    assert not check(made.output, ep=4, sample=0).passed and check(base("split"), ep=4, sample=0).passed
