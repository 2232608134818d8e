"""The calibrated methods, from the command to the files."""

from collections import defaultdict

import pytest
import torch

from mlaquant import InputError, quantize, validate
from mlaquant.algorithms import calibrated, hessian
from mlaquant.calibrate import experts, layer, passes, tokens
from tests.helpers.oracles import decoded, expert_inner, relative_error, sequences_of, watched, whole_model
from tests.helpers.releases import judge, make_release
from tests.helpers.toys import FAMILIES, editing, json_of, same_bits, save_tokenizer, shards_of, tensors_of

ON_GPU = torch.cuda.is_available()
SOLVERS = ["gptq", "guided"]


def ids_of(source, data):
    return sequences_of(source, data["calibration"], data["samples"], data["seq_len"])


@pytest.mark.parametrize(("family", "in_bf16"), [*((family, ON_GPU) for family in FAMILIES), ("glm4_moe_lite", True)])
def test_streamed_gradients_match_autograd_on_the_whole_model(toy, out, data, family, in_bf16, monkeypatch):
    # A random indexer's scores are all near ties, so BF16 changes its choice for most tokens. It gets to keep all.
    sizes = {"index_topk": 64} if family == "deepseek_v32" else {}
    source, gathered = toy(family, num_hidden_layers=3, **sizes), defaultdict(list)
    monkeypatch.setattr(
        "mlaquant.layerwise.model.working_dtype", lambda _: torch.bfloat16 if in_bf16 else torch.float32
    )
    direction = torch.randn(320, generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr(
        passes, "logit_probe", lambda logits, _: logits.float().softmax(-1) * direction.to(logits.device)
    )
    monkeypatch.setattr(calibrated, "ROUTER_PROBE", 0)
    monkeypatch.setattr(tokens, "FIRST_TOKEN_SHARE", 0)

    class Linear(calibrated.LinearStatistics):
        def add(self, inputs, gradients):
            gathered["linears"].append(gradients.float().cpu())
            super().add(inputs, gradients)

    class Experts(calibrated.ExpertStatistics):
        def add(self, expert, inputs, inner, routing, back):
            gathered[expert].append((inputs.float().T @ back.gate_up.float()).T.cpu())
            super().add(expert, inputs, inner, routing, back)

    monkeypatch.setattr(layer, "LinearStatistics", Linear)
    monkeypatch.setattr(experts, "ExpertStatistics", Experts)
    quantize(source, out, method="guided", include=["*.o_proj", "*.down_proj"], **data)

    model = whole_model(source).requires_grad_()
    logits, seen = watched(model, ids_of(source, data))
    outputs = [output for name, (_, output) in seen.items() if name.endswith((".o_proj", ".down_proj"))][::-1]
    stacks = [x for name, x in model.named_parameters() if name.endswith("experts.gate_up_proj")][::-1]
    expected = torch.autograd.grad(logits, outputs + stacks, logits.detach().softmax(-1) * direction)
    # Activations are stored in BF16, which sends a token to another expert now and then.
    found = gathered["linears"]
    for got, wanted in zip(found, expected[: len(outputs)], strict=True):
        errors = (got - wanted.flatten(0, 1)).norm(dim=1) / wanted.flatten(0, 1).norm(dim=1)
        assert errors.median() < (0.08 if in_bf16 else 0.02)
    stacks = expected[len(outputs) :]
    errors = [relative_error(gathered[e][i], x[e]) for i, x in enumerate(stacks) for e in range(4) if x[e].any()]
    assert torch.tensor(errors).median() < (0.15 if in_bf16 else 0.03)


@pytest.mark.parametrize("release", ["deepseek_v4", "glm_52", "kimi_k3"])
def test_gradients_pass_through_streams_and_shared_indices(tmp_path, out, data, release, monkeypatch):
    make_release(source := tmp_path / "source", release, quantized=False)
    save_tokenizer(source)
    direction, gathered = torch.randn(320, generator=torch.Generator().manual_seed(0)), defaultdict(list)
    monkeypatch.setattr(
        passes, "logit_probe", lambda logits, _: logits.float().softmax(-1) * direction.to(logits.device)
    )
    monkeypatch.setattr(calibrated, "ROUTER_PROBE", 0)
    monkeypatch.setattr(tokens, "FIRST_TOKEN_SHARE", 0)

    class Experts(calibrated.ExpertStatistics):
        def add(self, expert, inputs, inner, routing, back):
            gathered[expert].append(back.gate_up.T @ inputs)
            super().add(expert, inputs, inner, routing, back)

    monkeypatch.setattr(experts, "ExpertStatistics", Experts)
    quantize(source, out, method="guided", device="cpu", **data)
    model = judge(source).requires_grad_()
    logits = model(ids_of(source, data)).logits
    stacks = [x for name, x in model.named_parameters() if name.endswith("experts.gate_up_proj")][::-1]
    assert len(stacks) > 1
    for i, expected in enumerate(torch.autograd.grad(logits, stacks, logits.detach().softmax(-1) * direction)):
        errors = torch.tensor([relative_error(gathered[e][i], expected[e]) for e in gathered])
        assert errors.median() < 0.02, i


def test_the_logit_probe_has_the_hessian_of_the_kl_as_its_covariance():
    torch.manual_seed(0)
    logits = torch.randn(6) * 2
    kl = lambda other: torch.nn.functional.kl_div(other.log_softmax(0), logits.softmax(0), reduction="sum")  # noqa: E731
    probes = calibrated.logit_probe(logits.expand(40000, 6), torch.Generator().manual_seed(0))
    assert relative_error(probes.T @ probes / 40000, torch.autograd.functional.hessian(kl, logits)) < 0.02


def test_gram_matrices_and_their_noise():
    torch.manual_seed(0)
    device = torch.device("cuda" if ON_GPU else "cpu")
    x, weights = torch.randn(900, 600).bfloat16(), torch.randint(1, 3, (900, 1)).float() ** 2
    batch = hessian.HessianAccumulator(2, 600, device)
    for part in (slice(0, 400), slice(400, 900)):
        batch.add(0, x[part].to(device, torch.bfloat16 if ON_GPU else torch.float32), weights[part].to(device))
    estimate, gram = batch.finish(), (x.double() * weights).T @ x.double()
    shares = weights[:, 0] * x.double().square().sum(1) / gram.trace()
    assert relative_error(estimate.matrix[0].cpu(), gram / gram.diagonal().mean()) < 1e-5
    assert float(estimate.noise[0]) == pytest.approx(float(600 * shares.square().sum()) ** 0.5, rel=1e-4)
    assert torch.equal(estimate.matrix[1].cpu(), torch.eye(600))


def test_a_token_counts_by_the_root_of_its_gradients_length():
    torch.manual_seed(0)
    x, lengths = torch.randn(50, 24), torch.logspace(-6, 2, 50)[:, None] * (torch.arange(50) != 7)[:, None]
    directions = torch.nn.functional.normalize(torch.randn(50, 16))
    statistics = calibrated.LinearStatistics(16, 24, True, torch.device("cpu"))
    statistics.add(x, directions * lengths)
    for got, vectors in zip(statistics.finish(), (x.double(), directions.double()), strict=True):
        expected = (vectors * lengths.sqrt()).T @ vectors
        assert relative_error(got.matrix[0], expected / expected.diagonal().mean()) < 1e-5


@pytest.mark.parametrize("family, settings", [("deepseek_v3", {}), ("granitemoe", {"format": "int4"})])
def test_each_method_loses_less_than_the_one_before(toy, tmp_path, text, data, family, settings):
    kls = []
    for method in ("search", *SOLVERS):
        quantize(toy(family), tmp_path / method, scope="all", method=method, **settings, **data | {"samples": 24})
        kls.append(validate(tmp_path / method, toy(family), text=text, samples=8, seq_len=64).kl)
    assert kls[1] < 0.7 * kls[0] and kls[2] < kls[1]


@pytest.mark.parametrize("method", SOLVERS)
def test_the_files_are_those_of_any_other_method(toy, tmp_path, data, method):
    settings = {"scope": "all", "include": ["*kv_b_proj", "lm_head"]}
    result = quantize(toy(), tmp_path / "a", method=method, **settings, **data)
    quantize(toy(), tmp_path / "b", method="rtn", **settings)
    got, plain, original = tensors_of(tmp_path / "a"), tensors_of(tmp_path / "b"), tensors_of(toy())
    assert {n: (x.dtype, x.shape) for n, x in got.items()} == {n: (x.dtype, x.shape) for n, x in plain.items()}
    assert json_of(tmp_path / "a" / "config.json") == json_of(tmp_path / "b" / "config.json")
    for module, matrix in decoded(tmp_path / "a").items():
        assert relative_error(matrix, original[f"{module}.weight"]) < 0.2, module
        if module.endswith("up_proj"):
            assert same_bits(got[f"{module}.weight_scale_2"], got[f"{module[:-7]}gate_proj.weight_scale_2"])
    assert result.experts_per_rank == [4] and not list(tmp_path.glob("*work*"))


@pytest.mark.parametrize("method", ["rtn", *SOLVERS])
def test_tokens_per_expert_are_stored(toy, out, data, method):
    result = quantize(toy(), out, method=method, **data)
    _, seen = watched(whole_model(toy()), ids_of(toy(), data))
    expected = seen["model.layers.1.mlp.experts"][0][1].flatten().bincount(minlength=4).tolist()
    stored = json_of(out / "mlaquant-expert-load.json")
    dense, counts = stored["logical_count"]
    assert stored["version"] == 1 and dense == [0] * 4 and sum(counts) == 2 * 6 * 64
    assert counts == pytest.approx(expected, abs=25 if ON_GPU else 8)
    assert result.calibration.fewest_expert_tokens == min(counts)


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize("tokens_seen, bias", [({}, -1e4), ({"samples": 1, "seq_len": 4}, 0)], ids=["cold", "rare"])
def test_a_cold_or_rare_expert_is_no_worse_than_rtn(source, tmp_path, text, data, method, tokens_seen, bias):
    with editing(source) as tensors:
        tensors["model.layers.1.mlp.gate.e_score_correction_bias"][3] += bias
    result = quantize(source, tmp_path / "a", format="nvfp4", method=method, **data | tokens_seen)
    quantize(source, tmp_path / "b", method="rtn")
    assert result.fallbacks[experts.COLD_EXPERTS if bias else experts.RARE_EXPERTS] >= 1

    name, original = "model.layers.1.mlp.experts", tensors_of(source)
    inputs = watched(whole_model(source), sequences_of(source, text, 8, 64))[1][name][0][0].detach().double()

    def output(matrix):
        gate, up, down = (matrix(f"{name}.3.{x}_proj").double() for x in ("gate", "up", "down"))
        return (torch.nn.functional.silu(inputs @ gate.T) * (inputs @ up.T)) @ down.T

    exact = output(lambda module: original[f"{module}.weight"])
    ours, rtn = (relative_error(output(decoded(tmp_path / x).get), exact) for x in "ab")
    assert ours < rtn
    scales = [x.float() for n, x in tensors_of(tmp_path / "a").items() if ".experts.3." in n and "scale" in n]
    assert len(scales) == 9 and all(x.isfinite().all() and (x > 0).all() for x in scales)


def test_gates_curvature_comes_through_down_proj(toy):
    """With gradients that do not depend on the token, it is the Gram matrix of the real gradients."""
    torch.manual_seed(0)
    down, slopes = torch.randn(1, 24, 8), torch.randn(20000, 16) + torch.rand(16)
    outputs = torch.randn(20000, 24) @ torch.randn(24, 24)
    estimates = []
    for vectors in (outputs, slopes, slopes * (outputs @ down[0]).repeat(1, 2)):
        batch = hessian.HessianAccumulator(1, vectors.shape[1], torch.device("cpu"))
        batch.add(0, vectors)
        estimates.append(batch.finish())
    got = calibrated._gate_up_hessian(down, estimates[0].damped(), estimates[1])
    assert relative_error(got.matrix, estimates[2].matrix) < 0.05


def test_the_seed_decides_the_bytes(toy, tmp_path, data):
    for name, seed in (("a", 0), ("b", 0), ("c", 1)):
        quantize(toy(), tmp_path / name, method="guided", seed=seed, device="cpu", **data)
    assert shards_of(tmp_path / "a") == shards_of(tmp_path / "b") != shards_of(tmp_path / "c")


@pytest.mark.parametrize("method", SOLVERS)
@pytest.mark.parametrize(
    "name, value, words",
    [
        ("model.layers.1.mlp.experts.2.up_proj.weight", torch.nan, "experts.2.up_proj.weight holds NaN"),
        ("model.layers.0.self_attn.o_proj.weight", torch.inf, "o_proj.weight holds NaN"),
        ("model.layers.1.post_attention_layernorm.weight", 3e38, "NaN or infinity in layer 1"),
    ],
)
def test_nan_is_an_error_that_names_its_place(source, tmp_path, out, data, method, name, value, words):
    with editing(source) as tensors:
        tensors[name].view(-1)[5] = value
    with pytest.raises(InputError, match=words):
        quantize(source, out, method=method, **data)
    assert not (out / "config.json").exists() and not list(tmp_path.glob("*work*"))


@pytest.mark.parametrize(
    "flags, words",
    [
        (["--method", "gptq", "--calibration", "none"], "--method gptq needs calibration data"),
        (["--format", "nvfp4", "--calibration", "none"], "nvfp4a16"),
        (["--samples", 4], "--samples needs"),
        (["--rest", "fp8", "--layout", "modelopt", "--method", "rtn"], "drop --layout"),
        (["--max-memory", "lots"], "such as 24GiB"),
        (["--max-memory", "8"], "with its unit"),
    ],
)
def test_settings_that_cannot_work(toy, refused, flags, words):
    assert words in refused(toy(), *flags)


def test_too_little_data_says_how_much_there_was(toy, refused, text):
    message = refused(toy(), "--calibration", text, "--samples", 99, "--seq-len", 64)
    assert f"{len(text.read_bytes())} tokens" in message.replace(",", "")


def test_validating_on_the_calibration_text_warns(toy, out, data, tmp_path):
    quantize(toy(), out, method="gptq", **data)
    other = tmp_path / "other.txt"
    other.write_text(" ".join(str(i * i) for i in range(200)))
    assert (
        "was in the calibration data"
        in validate(out, toy(), text=data["calibration"], samples=2, seq_len=50).warnings[0]
    )
    assert not validate(out, toy(), text=other, samples=2, seq_len=50).warnings


def test_down_projs_inputs_are_those_of_the_routed_tokens(toy, out, data, monkeypatch):
    monkeypatch.setattr(tokens, "FIRST_TOKEN_SHARE", 0)
    gathered = {}

    class Experts(calibrated.ExpertStatistics):
        def add(self, expert, inputs, inner, routing, back):
            gathered.setdefault(expert, inner[routing[:, 0] != 0].float().cpu())  # without a GPU's padding
            super().add(expert, inputs, inner, routing, back)

    monkeypatch.setattr(experts, "ExpertStatistics", Experts)
    quantize(toy(), out, method="gptq", **data)
    model = whole_model(toy())
    inputs, routes, _ = watched(model, ids_of(toy(), data))[1]["model.layers.1.mlp.experts"][0]
    busiest = int(routes.flatten().bincount().argmax())
    expected = expert_inner(model.model.layers[1].mlp.experts, busiest, inputs[(routes == busiest).any(1)]).detach()
    assert relative_error(gathered[busiest].T @ gathered[busiest], expected.T @ expected) < 0.06


@pytest.mark.parametrize("method", SOLVERS)
def test_int4_attention_gets_a_warning_unless_it_is_guided(toy, out, data, method):
    warnings = quantize(toy(), out, format="int4", scope="all", method=method, **data).warnings
    assert any("collapse" in warning for warning in warnings) == (method == "gptq")
