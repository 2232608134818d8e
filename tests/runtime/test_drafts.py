"""Drafts that read the model's hidden states: EAGLE-3, DFlash and DSpark."""

import functools
import shutil

import pytest
import torch

from mlaquant import InputError, generate, validate
from mlaquant.kernels.decode.gpu import TritonKernels
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.drafts import drafter
from mlaquant.runtime.model import Tap
from mlaquant.utils.distributed import started
from tests.helpers.mock_hub import mock_hub
from tests.helpers.oracles import relative_error, whole_model
from tests.helpers.runtime_toys import CPU, NEW_TOKENS, PROMPTS, case, session_of
from tests.helpers.speculators import DRAFTS, KINDS, TOKENS, PlainDraft, make_draft, proposals_of
from tests.helpers.toys import editing, editing_json, files_of

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda:0") if ON_GPU else CPU


@pytest.fixture(scope="module")
def draft(toy, tmp_path_factory):
    return functools.cache(lambda name, **keys: make_draft(tmp_path_factory.mktemp(name), toy(), name, **keys))


@pytest.fixture
def own_draft(draft, tmp_path):
    """A copy that the test may change."""
    return lambda name: shutil.copytree(draft(name), tmp_path / name)


def assert_plain_logits(found, plain, tolerance=1e-5):
    assert found
    for tokens, proposed, logits in found:
        assert relative_error(logits, plain.logits(tokens, proposed)) < tolerance
        assert proposed == plain.target_ids(logits) and len(proposed) == TOKENS


def test_a_tap_gets_the_states_between_transformers_layers(toy):
    runner, model, prompt = session_of(toy()).runner, whole_model(toy()), PROMPTS[1]
    runner.model.tap = Tap([0, 1, 2], lambda states, _: torch.cat(states, 1))
    runner.reserve(1, len(prompt))
    (states,), logits = runner.prefill([SequenceChunk(0, 0, prompt)], keep=True)
    outputs = []
    for module in (model.model.embed_tokens, *model.model.layers, model.model.norm):
        module.register_forward_hook(lambda _, __, output: outputs.append(output[0]))
    assert relative_error(logits[0], model(torch.tensor([prompt])).logits[0, -1]) < 1e-5
    for got, expected in zip(states.chunk(4, 1), [outputs[-1], *outputs[:-1]], strict=True):
        assert relative_error(got, expected) < 1e-5


@pytest.mark.parametrize(("name", "keys"), [*((x, {}) for x in DRAFTS), *((x, {"hidden_size": 64}) for x in KINDS[:2])])
def test_logits_equal_those_of_whole_passes(toy, draft, name, keys):
    """Three texts share two rows, and one crosses a page."""
    made, folder = case(toy()), draft(name, **keys)
    session, chosen = session_of(made.folder, draft=str(folder), batch_size=2), [0, 1, 3]
    found = proposals_of(session, [PROMPTS[x] for x in chosen], [made.answers[x][:9] for x in chosen])
    assert_plain_logits(found, PlainDraft(folder, made.model))


@pytest.mark.parametrize("name", ["eagle3-deep", "dspark"])
def test_a_long_prompt_is_read_in_parts(toy, draft, name, monkeypatch):
    monkeypatch.setattr(drafter, "CAPTURE_SIZES", (1, 3))
    made = case(toy())
    session = session_of(made.folder, draft=str(draft(name)))
    found = proposals_of(session, PROMPTS[1:2], [made.answers[1][:6]])
    assert_plain_logits(found, PlainDraft(draft(name), made.model))


def test_a_reduced_head_that_is_not_stored_is_cut_from_the_models(toy, own_draft):
    made, folder = case(toy()), own_draft("dspark")
    plain = PlainDraft(folder, made.model)
    plain.tensors["lm_head.weight"] = made.model.lm_head.weight[plain.tensors["t2d"]]
    with editing(folder) as tensors:
        del tensors["lm_head.weight"]
    assert_plain_logits(proposals_of(session_of(made.folder, draft=str(folder)), PROMPTS[:1], made.answers[:1]), plain)


@pytest.mark.parametrize("name", ["eagle3-biased", "dflash-sliding", "dspark-rnn"])
def test_tritons_kernels_give_the_same_logits(toy, draft, name):
    """On a GPU the draft is in BF16. Only it runs on them here: in the interpreter, the model would take long."""
    made = case(toy())
    session = session_of(made.folder, DEVICE, draft=str(draft(name)))
    session.runner.use_graphs = False
    if not ON_GPU:
        runner = session._proposer._runner = type(session.runner)(session.runner.model)
        runner.kernels = TritonKernels(torch.float32)
    found = []
    proposer, choose = session._proposer, session._proposer.speculator.choose
    proposer.speculator.choose = lambda logits: found.append(logits[0].cpu()) or choose(logits)
    ((first, _),) = session.generate(PROMPTS[3:], 2)
    plain, logits = PlainDraft(draft(name), made.model), torch.stack(found).view(TOKENS, -1)
    expected = plain.logits([*PROMPTS[3], first], plain.target_ids(logits))
    assert relative_error(logits, expected) < (0.1 if ON_GPU else 1e-3)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.parametrize("name", DRAFTS)
def test_replayed_proposals_equal_eager_ones(toy, draft, name):
    proposals = []
    for use_graphs in (True, False):
        session, own = session_of(case(toy()).folder, DEVICE, draft=str(draft(name)), batch_size=3), []
        session.runner.use_graphs, proposer = use_graphs, session._proposer

        def noting(texts, count, proposer=proposer, propose=proposer.propose, own=own):
            if not own:
                for layer in proposer._cache.layers:
                    layer.entries.fill_(torch.nan)
            own.append(propose(texts, count))
            return own[-1]

        proposer.propose = noting
        session.generate(PROMPTS, NEW_TOKENS)
        assert {x.graph is not None for x in proposer.passes.values()} == {use_graphs}
        proposals.append(own)
    assert proposals[0] == proposals[1] and len({x for step in proposals[0] for own in step for x in own}) > 3


@pytest.mark.usefixtures("preloaded")
def test_drafts_change_no_answer_and_see_the_same_states_on_two_ranks(toy, draft):
    made = case(toy())
    with started(2, CPU, "mlaquant.runtime.worker") as ranks:
        for name in KINDS:
            session = session_of(made.folder, ranks=ranks, draft=str(draft(name)), draft_tokens=2)
            assert session.generate(PROMPTS, 5) == [x[:5] for x in made.answers] and session.proposed
        session = session_of(made.folder, ranks=ranks, draft=str(draft("eagle3")))
        found = proposals_of(session, PROMPTS[3:], [made.answers[3][:6]])
    assert_plain_logits(found, PlainDraft(draft("eagle3"), made.model))


def test_a_draft_comes_from_the_hub_and_its_code_is_not_run(toy, own_draft, run, monkeypatch, tmp_path):
    folder, flags = own_draft("eagle3"), ["generate", toy(), "--prompt", "river", "--max-tokens", 4, "--device", "cpu"]
    (folder / "eagle3.py").write_text("raise SystemExit(9)")
    with editing_json(folder / "config.json") as config:
        config["auto_map"] = {"": "eagle3.Config", "AutoConfig": "eagle3.Config"}
    with mock_hub(monkeypatch, tmp_path / "home") as hub:
        hub.add("org/draft", files_of(folder))
        result = run(*flags, "--draft", "org/draft", "--trust-remote-code").json
    assert result["token_ids"] == run(*flags).json["token_ids"] and result["draft_acceptance"] is not None


def test_validate_gives_each_models_acceptance_and_caches_by_the_draft(toy, own_draft, text, tmp_path, monkeypatch):
    """The draft knows one token only, so the share of that token in each model's answers decides."""
    made, folder = case(toy()), own_draft("eagle3")
    monkeypatch.setenv("MLAQUANT_CACHE_GB", "1")
    options = {"samples": 2, "seq_len": 16, "decode_samples": 1, "decode_tokens": 3, "draft_tokens": 1}
    options |= {"text": text, "draft": folder, "device": "cpu", "cache": tmp_path / "cache"}
    answers, decode = [], type(session_of(toy())).generate
    monkeypatch.setattr(
        "mlaquant.runtime.batching.Session.generate", lambda *given: answers.extend(decode(*given)) or answers[-1:]
    )
    assert validate(made.folder, made.source, **options).decode.reference_draft_acceptance == 0
    token = answers[0][1]
    with editing(folder) as tensors:
        tensors["d2t"] = token - torch.arange(100)
    report = validate(made.folder, made.source, **options).decode
    assert report.reference_draft_acceptance == 1
    assert report.draft_acceptance == (1 if answers[1][1] == token else (answers[1][2] == token) / 2)


LAYER = "transformer_layer_config"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("eagle3", {LAYER: {"vocab_size": 384}}, "'vocab_size' of 384, and .* of 320"),
        ("dflash", {LAYER: {"hidden_size": 64}}, "states of size 64, and .* 'hidden_size' of 128"),
        ("dspark", {"aux_hidden_state_layer_ids": [0, 1, 3]}, r"layers \[0, 1, 3\].* from 0 to 2"),
        ("dflash", {"aux_hidden_state_layer_ids": [0, 1, 1]}, "must be distinct"),
        ("eagle3", {"eagle_aux_hidden_state_layer_ids": None}, r"layers \[2, 1, -1\]"),
        ("dflash", {"aux_hidden_state_layer_ids": [0, 1]}, r"fc.weight has the shape \[128, 384\].* \[128, 256\]"),
        ("eagle3", {"speculators_model_type": "peagle"}, "'peagle'. The runtime runs eagle3, dflash, dspark"),
        ("eagle3", {"fc_norm": True}, "fc_norm.0.weight is missing"),
        ("eagle3-deep", {"fc_norm": False}, "has fc_norm.0.weight.* no place"),
        ("eagle3", {"quantization_config": {"format": "float-quantized"}}, "is quantized"),
        ("eagle3", {LAYER: {"hidden_act": "gelu"}}, "hidden_act"),
        ("eagle3", {LAYER: {"num_key_value_heads": 3}}, "must divide"),
        ("eagle3", {LAYER: {"rope_parameters": {"rope_type": "llama3"}}}, "The draft .* asks for 'llama3'"),
        ("eagle3", {LAYER: {"rope_parameters": {"rope_type": "yarn"}}}, "original_max_position_embeddings"),
        ("dflash", {"mask_token_id": None}, "mask_token_id"),
        ("dflash", {"mask_token_id": 320}, "'mask_token_id' lies outside"),
        ("dflash", {"block_size": 1}, "'block_size' must be from 2"),
        ("dflash", {"block_size": 3}, "holds 2 tokens. Lower --draft-tokens"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type"),
        ("dspark", {"d2t": torch.arange(100) * 3}, "d2t leads outside"),
        ("dspark", {"fc.weight": torch.zeros(128, 384, dtype=torch.int8)}, "fc.weight has the type I8"),
        ("eagle3", {"speculators_model_type": ..., "architectures": ["LlamaForCausalLMEagle3"]}, "speculators convert"),
    ],
)
def test_a_draft_is_refused_by_its_cause_before_the_model_loads(toy, own_draft, monkeypatch, name, change, message):
    monkeypatch.setattr("mlaquant.runtime.worker.load_runner", lambda *_: pytest.fail("the model was loaded"))
    with editing_json((folder := own_draft(name)) / "config.json") as config, editing(folder) as tensors:
        for key, value in change.items():
            if value is ...:
                del config[key]
            else:
                (tensors if key in tensors else config)[key] = config[key] | value if key == LAYER else value
    with pytest.raises(InputError, match=message):
        generate(toy(), "x", draft=folder, draft_tokens=TOKENS, device="cpu")
