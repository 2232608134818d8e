"""The decode runtime against transformers, in float32."""

import shutil

import pytest
import torch

from mlaquant import InputError, quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.kernels.decode.gpu import TritonKernels
from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.layerwise.model import StreamedModel
from mlaquant.runtime import model_runner
from mlaquant.runtime.batching import Session
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.sampling import SamplingParams
from tests.helpers.oracles import relative_error, whole_model
from tests.helpers.runtime_toys import (
    CPU,
    NEW_TOKENS,
    PROMPTS,
    case,
    expected_logits,
    followed,
    has_mtp,
    logits_of,
    random_prompts,
    session_of,
)
from tests.helpers.toys import FAMILIES, editing, editing_json, json_of, tensors_of

YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 64}


def error_of(session, model, prompts=PROMPTS, steps=5):
    rests = [random_prompts(steps + i)[0] for i in range(len(prompts))]
    return relative_error(followed(session, prompts, rests), expected_logits(model, prompts, rests))


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_tokens_equal_transformers(toy, family):
    made = case(toy(family))
    assert error_of(session_of(made.folder), made.model) < 1e-5
    options = [{}, {"batch_size": 2}, {"draft": str(made.source)}, {"gpu_experts": 0}, {"gpu_experts": 3}]
    for chosen in options + [{"draft": "mtp", "draft_tokens": 2}] * has_mtp(family):
        assert session_of(made.folder, **chosen).generate(PROMPTS, NEW_TOKENS) == made.answers, chosen


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("deepseek_v3", {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}, "attention_bias": True}),
        ("deepseek_v3", {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "rope_interleave": False}),
        ("deepseek_v2", {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "topk_method": "group_limited_greedy"}),
        ("deepseek_v2", {"n_shared_experts": 2, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}}),
        (
            "qwen3_moe",
            {"rope_parameters": YARN, "norm_topk_prob": True, "mlp_only_layers": [1], "dtype": torch.float16},
        ),
    ],
)
def test_unquantized_checkpoints_run_with_their_config(toy, family, sizes):
    source = toy(family, **sizes)
    assert error_of(session_of(source), whole_model(source)) < 1e-5


def test_sparse_attention_follows_the_fields_and_not_the_name(toy, tmp_path):
    sparse = whole_model(toy("deepseek_v32"))
    renamed = shutil.copytree(toy("deepseek_v32"), tmp_path / "renamed")
    with editing_json(renamed / "config.json") as config:
        config |= {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
    assert error_of(session_of(renamed), sparse) < 1e-5
    with editing_json(renamed / "config.json") as config:
        del config["index_topk"]
    assert error_of(session_of(renamed), sparse) > 1e-2


@pytest.mark.parametrize("family", ["deepseek_v32", "glm4_moe"])
def test_chunks_of_a_prompt_attend_to_the_cache(toy, family, monkeypatch):
    monkeypatch.setattr(model_runner, "PREFILL_TOKENS", 25)
    made = case(toy(family))
    assert error_of(session_of(made.folder), made.model) < 1e-5
    assert session_of(made.folder, draft="mtp").generate(PROMPTS, NEW_TOKENS) == made.answers


def streamed_logits(folder, tokens):
    """From transformers' layers, with the rounding that the checkpoint declares."""
    model, ids = StreamedModel(open_checkpoint(locate(folder)), CPU), torch.tensor([tokens])
    with torch.no_grad(), model.embedding(ids) as embed, model.head() as head:
        hidden = embed(ids)
        for layer in range(2):
            (hidden,), _ = model.run_layer(layer, hidden)
        return head(hidden)[0]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {"format": "nvfp4", "scope": "all"}),
        ("deepseek_v3", {"format": "nvfp4", "rest": "fp8", "layout": "modelopt"}),
        ("deepseek_v3", {"format": "int4", "rest": "fp8"}),
        ("deepseek_v3", {"format": "fp8"}),
        ("deepseek_v3", {"kv_cache": "fp8"}),
        ("qwen3_moe", {"kv_cache": "fp8"}),
    ],
)
def test_activations_and_the_cache_are_rounded_as_declared(toy, out, data, family, settings):
    quantize(toy(family), out, method="rtn", **data, **settings)
    (tokens,) = random_prompts(24)
    got, expected = followed(session_of(out), [tokens[:1]], [tokens[1:]]), streamed_logits(out, tokens)[:-1]
    # A value on the edge between two codes may fall either way, which changes a few tokens.
    assert ((got - expected).norm(dim=1) / expected.norm(dim=1)).median() < 1e-3
    with editing_json(out / "config.json") as config:
        del config["quantization_config"]
    (out / "hf_quant_config.json").unlink(missing_ok=True)
    assert relative_error(followed(session_of(out, as_reference=True), [tokens[:1]], [tokens[1:]]), expected) > 1e-2


def test_unequal_global_scales_are_fused_as_engines_fuse_them(toy, tmp_path):
    made = case(toy("deepseek_v2"), layout="modelopt", scope="mlp")
    changed = shutil.copytree(made.folder, tmp_path / "changed")
    with editing(changed) as tensors:
        tensors["model.layers.1.mlp.experts.0.up_proj.weight_scale_2"] *= 10
        tensors["model.layers.0.mlp.gate_proj.weight_scale_2"] /= 10
    assert error_of(session_of(changed), made.model) < 1e-5


@pytest.mark.skipif(torch.cuda.is_available(), reason="test_graphs runs the compiled kernels")
@pytest.mark.parametrize(
    ("family", "sizes"), [("deepseek_v32", {"num_hidden_layers": 1, "first_k_dense_replace": 0}), ("glm4_moe", {})]
)
def test_the_triton_kernels_run_a_model(toy, family, sizes):
    made = case(toy(family, **sizes))
    session = session_of(made.folder)
    session.runner.kernels = TritonKernels(torch.float32)
    prompts, rests = random_prompts(26), [[5, 6]]
    assert relative_error(followed(session, prompts, rests), expected_logits(made.model, prompts, rests)) < 1e-5


def test_the_reference_kernels_take_over_from_kernels_that_fail(toy, caplog):
    class Broken(ReferenceKernels):
        def route(self, *_):
            raise RuntimeError("no compiler")

    made = case(toy())
    session = session_of(made.folder)
    session.runner.kernels = Broken(torch.float32)
    assert session.generate(PROMPTS, NEW_TOKENS) == made.answers
    assert "PyTorch takes over" in caplog.text and "no compiler" in caplog.text


@pytest.mark.parametrize("gpu_experts", [None, 0])
def test_a_step_may_have_no_tokens(toy, gpu_experts):
    own = session_of(toy(), gpu_experts=gpu_experts).runner
    own.reserve(1, 8)
    assert own.step([]).logits.shape == (0, 320)
    assert relative_error(own.step([SequenceChunk(0, 0, [5, 6])]).logits, logits_of(whole_model(toy()), [5, 6])) < 1e-5


def test_the_busiest_experts_stay_on_the_device(toy, out, data, monkeypatch):
    quantize(toy(), out, method="rtn", **data)
    loads, stacks = json_of(out / "mlaquant-expert-load.json")["logical_count"][1], []
    original = ReferenceKernels.add_experts

    def noting(self, hidden, inputs, norm, gate_up, *rest):
        stacks.append(gate_up.data)
        original(self, hidden, inputs, norm, gate_up, *rest)

    monkeypatch.setattr(ReferenceKernels, "add_experts", noting)
    session_of(out, gpu_experts=1).generate([[5]], 1)
    busiest = loads.index(max(loads))
    assert busiest != 0
    gate = tensors_of(out)[f"model.layers.1.mlp.experts.{busiest}.gate_proj.weight"]
    assert len(stacks[0]) == 1 and torch.equal(stacks[0][0, :128].view(torch.uint8), gate)


@pytest.mark.parametrize("temperature", [0, 1])
def test_async_scheduling_changes_no_answer(toy, temperature):
    prompts, sampling = random_prompts(5, 9, 63, 7, 4), SamplingParams(temperature=temperature)
    answers = []
    for ahead in (False, True):
        session = session_of(case(toy()).folder, batch_size=3)
        session.runner.async_scheduling = ahead
        answers.append(session.generate(prompts, 6, finished=lambda i, x: len(x) == 2 + i * 2, sampling=sampling))
    assert answers[0] == answers[1] and list(map(len, answers[1])) == [2, 4, 6, 6, 6]


def test_any_proposer_can_be_verified(toy):
    made = case(toy())

    class KnowsTwo:
        reads_states = False
        reserve = release = lambda *_: None

        def propose(self, texts, count):
            coming = [(made.answers[x.index] + [0] * 3)[len(x.answer) :] for x in texts]
            return [[first, second, third ^ 1, 0][:count] for first, second, third, *_ in coming]

    session = Session(session_of(made.folder).runner, proposer=KnowsTwo(), draft_tokens=4)
    assert session.generate(PROMPTS, 10) == [answer[:10] for answer in made.answers]
    assert session.draft_acceptance == (2 + 2 + 2) / (4 + 4 + 2)


def test_a_model_accepts_all_of_its_own_draft(toy):
    session = session_of(toy(), draft=str(toy()), draft_tokens=4, batch_size=3)
    session.generate(PROMPTS, NEW_TOKENS)
    assert session.draft_acceptance == 1


def test_mtp_proposals_equal_those_of_transformers_layer(toy):
    made = case(toy())
    session, tensors, proposals = session_of(made.folder, draft="mtp", draft_tokens=2), tensors_of(made.folder), []
    original = session._proposer.propose

    def noting(texts, count):
        found = original(texts, count)
        proposals.extend((list(text.tokens), draft) for text, draft in zip(texts, found, strict=True))
        return found

    def norm(values, name):
        return torch.rms_norm(values, [128], tensors[f"model.layers.2.{name}.weight"].float(), 1e-6)

    session._proposer.propose = noting
    session.generate(PROMPTS[1:3], 5)
    model, draft = made.model.model, whole_model(made.source).model  # the toy's MTP layer is a copy of its last
    draft.layers, draft.norm = draft.layers[1:], torch.nn.Identity()
    assert len(proposals) >= 6
    for tokens, proposed in proposals:
        states = model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for token in proposed:
            joined = torch.cat(
                [norm(model.embed_tokens(torch.tensor([tokens[1:]])), "enorm"), norm(states, "hnorm")], -1
            )
            inputs = joined @ tensors["model.layers.2.eh_proj.weight"].float().T
            last = norm(draft(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, -1:], "shared_head.norm")
            assert token == made.model.lm_head(last).argmax()
            tokens, states = [*tokens, token], torch.cat([states, last], 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_act": "gelu"}, "'hidden_act' called 'gelu'"),
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "asks for 'linear'"),
        ({"v_head_dim": 64}, r"o_proj.weight has the shape \[128, 128\], but the config says \[128, 256\]"),
        ({"num_experts_per_tok": 5}, "do not fit 4 experts"),
    ],
)
def test_a_config_that_cannot_run_is_refused(source, change, message):
    with editing_json(source / "config.json") as config:
        config |= change
    with pytest.raises(InputError, match=message):
        session_of(source)
