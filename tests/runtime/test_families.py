"""The frontier families' releases, and our outputs of them, through the runtime. It is held to transformers."""

import shutil

import pytest
import torch
from transformers import MixtralConfig, MixtralForCausalLM

from mlaquant import InputError, generate, quantize, split
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.split_reader import open_model
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.config.generation import RuntimeConfig
from mlaquant.kernels.decode.gpu import TritonKernels
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.layerwise.model import StreamedModel
from mlaquant.models import FAMILY_KEY
from mlaquant.runtime import model_runner
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.session import load_session
from mlaquant.utils.distributed import started
from tests.helpers.oracles import relative_error
from tests.helpers.releases import RELEASES, RUNNABLE, judge, make_release
from tests.helpers.runtime_toys import (
    CPU,
    PROMPTS,
    expected_logits,
    followed,
    logits_of,
    random_prompts,
    released,
    session_of,
)
from tests.helpers.shrunk import make_shrunk
from tests.helpers.toys import COMMON, editing, editing_json

SHORT = random_prompts(3, 29)
"""One passes every toy's window and `index_topk`."""


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    """A derived family that attends in transformers' layers."""
    return make_shrunk(tmp_path_factory.mktemp("mixtral"), "mixtral")


def assert_greedy(session, model, prompts=SHORT, count=4):
    """The answers are transformers' own, and so are the logits along them."""
    answers = session.generate(prompts, count)
    expected = expected_logits(model, prompts, answers)
    assert expected.argmax(1).view(-1, count).tolist() == answers
    assert relative_error(followed(session, prompts, answers), expected) < 1e-5


@pytest.mark.parametrize("name", RUNNABLE)
def test_logits_and_greedy_tokens_equal_transformers(release, name, monkeypatch):
    source, output = released(release(name), name)
    assert_greedy(session_of(source.folder, as_reference=True), source.model, [*SHORT, PROMPTS[2][:126]], 5)
    monkeypatch.setattr(model_runner, "PREFILL_TOKENS", 25)
    assert_greedy(session_of(output.folder, as_reference=True, batch_size=2, gpu_experts=2), output.model, PROMPTS)


@pytest.mark.parametrize("name", ["glm_52", "mimo_v2_flash"])
def test_drafts_change_no_answer(release, name):
    _, made = released(release(name), name)
    session = session_of(made.folder, draft="mtp" if name == "glm_52" else str(made.source), draft_tokens=2)
    assert_greedy(session, made.model, count=6)
    assert session.proposed


@pytest.mark.usefixtures("preloaded")
def test_ranks_share_the_cache_or_the_experts(release, tmp_path):
    with started(2, CPU, "mlaquant.runtime.worker") as ranks:
        for name in ["glm_52", "mimo_v2_flash", "kimi_k25", "deepseek_v4", "kimi_linear", "qwen3_5_moe"]:
            _, made = released(release(name), name)
            split(made.folder, tmp_path / name, ranks=2, redundant=2 * (name == "qwen3_5_moe"))
            options = RuntimeConfig(context_parallel=1 if name == "deepseek_v4" else 2)
            session = load_session(open_model(tmp_path / name), CPU, options, ranks, as_reference=True)
            assert_greedy(session, made.model)
            assert session.cached_tokens_per_rank == [32 // options.context_parallel] * 2, name


@pytest.mark.parametrize("name", ["deepseek_v4", "kimi_k25", "kimi_linear", "kimi_k3", "mimo_v2_flash", "qwen3_5_moe"])
def test_the_commands_run_a_release_and_its_output(release, name, run, text):
    source, output = released(release(name), name)
    flags = ["--trust-remote-code", "--device", "cpu"]
    got = run("generate", source.folder, "--prompt", "abc", "--max-tokens", 3, *flags).json
    assert len(got["token_ids"]) == 3 or got["stopped_by"] == "end_token"  # random weights may choose it
    assert got["cached_tokens_per_rank"] == [got["prompt_tokens"] + len(got["token_ids"]) - 1]
    flags += ["--text", text, "--samples", 2, "--seq-len", 32, "--decode", "--decode-tokens", 3]
    flags += ["--tasks", "arithmetic", "--task-samples", 1, "--task-max-tokens", 2]
    report = run("validate", output.folder, "--reference", source.folder, *flags).json
    assert 0 < report["decode"]["kl"] < 0.1 and len(report["tasks"]) == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_5_moe", {"format": "nvfp4", "scope": "all"}),
        ("qwen3_5_moe", {"kv_cache": "fp8"}),
        ("kimi_linear", {"kv_cache": "fp8"}),
        ("mimo_v2_flash", {"kv_cache": "fp8"}),
    ],
)
def test_activations_and_the_cache_are_rounded_as_when_teacher_forced(release, out, data, name, settings):
    quantize(release(name), out, method="rtn", trust_remote_code=True, **data | {"samples": 1}, **settings)
    # A near tie in the cache changes every later token of its sequence, so the median is over several.
    ids = torch.tensor([x[:20] for x in random_prompts(*range(20, 25))])
    model, halves = StreamedModel(open_checkpoint(locate(out)), CPU), (ids[:, :12].tolist(), ids[:, 12:].tolist())
    with torch.no_grad(), model.embedding(ids) as embed, model.head() as head:
        hidden = embed(ids)
        for layer in range(model.config.num_hidden_layers):
            (hidden,), _ = model.run_layer(layer, hidden)
        expected = head(hidden)[:, 11:-1].flatten(0, 1)
    got = followed(session_of(out), *halves)
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-4
    with editing_json(out / "config.json") as config:
        del config["quantization_config"]
    (out / "hf_quant_config.json").unlink(missing_ok=True)
    assert relative_error(followed(session_of(out, as_reference=True), *halves), expected) > 1e-3


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_graphs runs the compiled kernels")
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("deepseek_v4", {"compress_ratios": [0]}),
        (
            "mimo_v2_flash",
            {
                "hybrid_layer_pattern": [1],
                "moe_layer_freq": [0],
                "layer_types": ["sliding_attention"],
                "mlp_layer_types": ["dense"],
            },
        ),
    ],
)
def test_the_triton_kernels_run_a_layer_of_a_release(tmp_path, name, sizes):
    folder, (tokens,) = make_release(tmp_path, name, num_hidden_layers=1, **sizes), random_prompts(20)
    runner = session_of(folder, as_reference=True).runner
    runner.kernels, runner._fall_back = TritonKernels(torch.float32), lambda _: False
    runner.reserve(1, 20)
    logits = runner.step([SequenceChunk(0, 0, tokens)]).logits
    assert relative_error(logits, logits_of(judge(folder), tokens)) < 1e-5


def test_a_table_of_routes_may_repeat_an_expert_but_not_invent_one(release, tmp_path):
    folder, name = shutil.copytree(release("deepseek_v4"), tmp_path / "v4"), "layers.0.ffn.gate.tid2eid"
    with editing(folder) as tensors:
        tensors[name][::2] = 3
    session, original = session_of(folder, as_reference=True), ReferenceKernels.add_experts

    class Strict(ReferenceKernels):
        def add_experts(self, *arguments):
            assert ((arguments[5].experts.diff() != 0) | (arguments[5].experts[:, 1:] < 0)).all()
            original(self, *arguments)

    session.runner.kernels, session.runner._fall_back = Strict(torch.float32), lambda _: False
    assert_greedy(session, judge(folder))
    with editing(folder) as tensors:
        tensors[name][7] = 4
    with pytest.raises(InputError, match="tid2eid names experts beyond the config's 4"):
        session_of(folder)


def test_mxfp4_that_nvfp4_cannot_hold_is_reported(release, tmp_path, caplog):
    session_of(folder := shutil.copytree(release("deepseek_v4"), tmp_path / "v4"))
    assert "octaves" not in caplog.text
    with editing(folder) as tensors:
        tensors["layers.1.ffn.experts.2.w2.scale"].view(torch.uint8)[0, :3] -= 20
    assert_greedy(session_of(folder, as_reference=True), judge(folder))
    assert "3 blocks of layers.1.ffn.experts.0.w2" in caplog.text


def test_the_reference_kernels_take_over_between_transformers_layers(mixtral, caplog):
    class Broken(ReferenceKernels):
        def add_experts(self, *_):
            raise RuntimeError("no compiler")

    session = session_of(mixtral)
    session.runner.kernels = Broken(torch.float32)
    assert_greedy(session, MixtralForCausalLM.from_pretrained(mixtral, dtype=torch.float32).requires_grad_(False))
    assert "PyTorch takes over" in caplog.text


def test_a_described_family_runs_in_transformers_layers(tmp_path):
    torch.manual_seed(0)
    model = MixtralForCausalLM(MixtralConfig(**COMMON, num_key_value_heads=2, num_local_experts=4, sliding_window=8))
    model.save_pretrained(tmp_path)
    with editing_json(tmp_path / "config.json") as config:
        config[FAMILY_KEY] = {
            "experts": "block_sparse_moe.experts",
            "router": "block_sparse_moe.gate",
            "projections": ["w1", "w3", "w2"],
            "expert_width": "intermediate_size",
        }
    session, tokens = session_of(tmp_path), []
    assert_greedy(session, model.eval().requires_grad_(False))
    session.runner._layers[0].mlp.experts.register_forward_pre_hook(lambda _, given: tokens.append(len(given[0])))
    session.generate([[1, 2], [3, 4, 5]], 3)
    assert tokens == [5, 2, 2]
    with editing_json(tmp_path / "config.json") as config:
        config["hidden_act"] = "gelu"
    assert_greedy(session_of(tmp_path), MixtralForCausalLM.from_pretrained(tmp_path).requires_grad_(False))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mixtral", {"draft": "glm_reap"}, "Mixtral attends in transformers' layers.* take back a token. Drop --draft"),
        ("mixtral", {"context_parallel": 2}, "cannot be sharded. Drop --context-parallel"),
        ("glm_reap", {"draft": "mixtral"}, "cannot be a draft: Mixtral"),
        ("kimi_k25", {"draft": "mtp"}, "no MTP layer: language_model.model.layers.2.eh_proj.weight is missing"),
    ],
)
def test_what_a_family_cannot_do_is_refused_before_loading(release, mixtral, monkeypatch, name, options, message):
    folder = mixtral if name == "mixtral" else release(name)
    options = {key: mixtral if x == "mixtral" else release(x) if x in RELEASES else x for key, x in options.items()}
    monkeypatch.setattr(TensorIO, "chunks", lambda *_: pytest.fail("a weight was read"))
    with pytest.raises(InputError, match=message):
        generate(folder, "abc", device="cpu", trust_remote_code=True, **options)
