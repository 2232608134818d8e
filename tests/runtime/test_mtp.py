"""The MTP layers that lie in a tree of their own, against transformers' layers, and drafts for those families.

An MTP layer here is the last layer of a second, altered model. That one is the oracle, with its input replaced.
"""

import functools
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm

from mlaquant import InputError, generate, quantize
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.drafts import Text
from mlaquant.utils.distributed import started
from tests.helpers.oracles import relative_error
from tests.helpers.releases import RELEASES, judge, make_release
from tests.helpers.runtime_toys import CPU, greedy, random_prompts, session_of
from tests.helpers.shrunk import make_shrunk
from tests.helpers.speculators import PlainDraft, make_draft, proposals_of
from tests.helpers.sweep import whole_model
from tests.helpers.toys import editing_json, tensors_of

_QWEN = {"enorm": "mtp.pre_fc_norm_embedding", "hnorm": "mtp.pre_fc_norm_hidden", "eh_proj": "mtp.fc"}
_QWEN_NAMES = {"LAST": "mtp.layers.0.", r"model\.(language_model\.)?(?=norm\.|hyper_connection_mixer)": "mtp."}
_MIMO = "model.mtp.layers.0."
FAMILIES = {
    "deepseek_v4": (
        {"num_hidden_layers": 2, "compress_ratios": [4, 0, 0]},
        {"LAST": "mtp.0.", r"(?=norm\.|hc_head)": "mtp.0."},
        {x: f"mtp.0.{x}" for x in ("enorm", "hnorm", "e_proj", "h_proj")},
    ),
    "mimo_v2_flash": (
        {"moe_layer_freq": [0, 1, 0]},
        {"LASTpost_attention": f"{_MIMO}pre_mlp", "LAST": _MIMO, r"model\.norm": f"{_MIMO}final_layernorm"},
        {x: _MIMO + x for x in ("enorm", "hnorm", "eh_proj")},
    ),
    "kimi_linear": (
        {},
        {"LAST": "model.layers.3.", r"model\.norm": "model.layers.3.shared_head.norm"},
        {x: f"model.layers.3.{x}" for x in ("enorm", "hnorm", "eh_proj")},
    ),
    "qwen3_5_moe": ({}, _QWEN_NAMES, _QWEN),
    "qwen3_next": ({}, _QWEN_NAMES, _QWEN),
    "qwen4_moe": (
        {"indexer_n_heads": 32},
        _QWEN_NAMES,
        {x: _QWEN[x] for x in ("enorm", "hnorm")} | {"e_proj": "mtp.fc_embedding", "h_proj": "mtp.fc_hidden"},
    ),
}
"""The toy's sizes, the MTP layer's names for the model's own, and the modules that make its input."""
PROMPTS = random_prompts(2, 21)


def rewritten(source, folder, tensors):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    save_file({key: x.contiguous() for key, x in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(name):
        (sizes, names, joining), root = FAMILIES[name], tmp_path_factory.mktemp(name)
        if name in RELEASES:
            source, load = make_release(root / "source", name, quantized=False, **sizes), judge
        else:
            source, load = make_shrunk(root / "source", name, **sizes), lambda x: whole_model(x, name)
        model, tensors = (
            load(source).requires_grad_(False),
            {k: x for k, x in tensors_of(source).items() if "mtp" not in k},
        )
        last, altered, own = rf"(.*\.)?layers\.{len(model.get_decoder().layers) - 1}\.", {}, {}
        for key, x in tensors.items():
            patterns = ((old.replace("LAST", last), new) for old, new in names.items())
            if mtp := next((new + key[m.end() :] for old, new in patterns if (m := re.match(old, key))), None):
                own[mtp] = altered[key] = (x * torch.empty(x.shape).uniform_(0.5, 1.5)).to(x.dtype)
        hidden, is_qwen = model.lm_head.weight.shape[1], name.startswith("qwen")
        shapes = dict.fromkeys(("e_proj", "h_proj"), (hidden, hidden)) | {"eh_proj": (hidden, 2 * hidden)}
        shapes["hnorm"] = (hidden * getattr(model.config.get_text_config(), "hc_count", 1),)
        parts = {x: torch.randn(shapes.get(x, hidden)).mul(0.1).bfloat16().float() for x in joining}
        own |= {f"{joining[x]}.weight": (y + ("norm" in x and not is_qwen)) for x, y in parts.items()}
        return SimpleNamespace(
            folder=rewritten(source, root / "whole", tensors | own),
            model=model,
            oracle=load(rewritten(source, root / "altered", tensors | altered)).requires_grad_(False),
            parts={x: y + ("norm" in x) for x, y in parts.items()},
            answers=[greedy(model, x, 6) for x in PROMPTS],
        )

    return make


def run_layers(model, tokens, has_streams, inputs=None):
    """The state that an MTP layer goes on from, and the last logits. `inputs` replace those of the last layer."""
    found, last = [], model.get_decoder().layers[-1]
    hooks = [(last if has_streams else model.get_decoder().norm).register_forward_hook(lambda *x: found.append(x[2]))]
    if inputs is not None:
        hooks.append(last.register_forward_pre_hook(lambda _, x: (inputs.view_as(x[0]), *x[1:])))
    logits = model(torch.tensor([tokens]), use_cache=False).logits[0, -1]
    for hook in hooks:
        hook.remove()
    return found[0][0].flatten(1), logits


def expected_logits(made, tokens, proposed):
    parts, has_streams, found = made.parts, "e_proj" in made.parts, []

    def norm(values, name):
        runs = values.unflatten(1, (-1, len(parts[name])))
        return rms_norm(runs, parts[name].shape, parts[name], made.model.config.get_text_config().rms_norm_eps).flatten(
            1
        )

    states, _ = run_layers(made.model, tokens[:-1], has_streams)
    for step in range(len(proposed)):
        ids = tokens[1:] + proposed[:step]
        token, before = norm(made.model.get_input_embeddings().weight[ids], "enorm"), norm(states, "hnorm")
        if has_streams:
            inputs = (
                before.view(len(ids), -1, token.shape[1]) @ parts["h_proj"].T + (token @ parts["e_proj"].T)[:, None]
            )
        else:
            inputs = torch.cat([token, before], 1) @ parts["eh_proj"].T
        own, logits = run_layers(made.oracle, ids, has_streams, inputs)
        states = torch.cat([states, own[-1:]])
        found.append(logits)
    return torch.stack(found)


def assert_expected_proposals(session, made):
    """The model is handed the true tokens, spoilt in turn, so that steps accept none, one and both."""
    proposer, steps, found = session._proposer, [], []
    propose, step = proposer.propose, proposer._runner.step

    def noting_step(*given, **named):
        steps.append((output := step(*given, **named)).logits.clone())
        return output

    def noting(texts, count):
        steps.clear()
        proposed = propose(texts, count)
        found.extend(zip([list(x.tokens) for x in texts], proposed, torch.stack(steps, 1), strict=True))
        coming = [made.answers[x.index][len(x.answer) :][:count] for x in texts]
        return [[x ^ (i == (len(found) + row) % 3) for i, x in enumerate(own)] for row, own in enumerate(coming)]

    proposer.propose, proposer._runner.step = noting, noting_step
    assert session.generate(PROMPTS, 6) == made.answers and 0 < session.draft_acceptance < 1
    for tokens, proposed, logits in found:
        assert relative_error(logits, expected_logits(made, tokens, proposed)) < 1e-4
        assert proposed == logits.argmax(1).tolist()


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_those_of_transformers_layer(made, name, request):
    case = made(name)
    request.getfixturevalue("poisoned")
    assert_expected_proposals(session_of(case.folder, draft="mtp", draft_tokens=2), case)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("no_fallback")
@pytest.mark.parametrize("name", FAMILIES)
def test_replayed_proposals_equal_eager_ones(made, name, request):
    folder, found = made(name).folder, {True: [], False: []}
    request.getfixturevalue("poisoned")
    for use_graphs, own in found.items():
        session = session_of(folder, torch.device("cuda:0"), draft="mtp", draft_tokens=2)
        proposer = session._proposer
        session.runner.use_graphs = proposer._runner.use_graphs = use_graphs
        proposer.propose = lambda *given, own=own, propose=proposer.propose: own.append(propose(*given)) or own[-1]
        session.generate(PROMPTS, 12)
        assert bool(proposer._runner.cuda_graphs) == use_graphs
    assert found[True] == found[False] and len({x for step in found[True] for own in step for x in own}) > 3


@pytest.mark.usefixtures("preloaded")
def test_the_streams_reach_it_on_two_ranks(made):
    with started(2, CPU, "mlaquant.runtime.worker") as ranks:
        session = session_of(made("deepseek_v4").folder, ranks=ranks, draft="mtp", draft_tokens=2)
        assert_expected_proposals(session, made("deepseek_v4"))


def test_its_experts_may_be_stacked(made, tmp_path):
    tensors, experts = tensors_of(made("qwen4_moe").folder), "mtp.layers.0.mlp.experts"
    if f"{experts}.down_proj" not in tensors:
        count = made("qwen4_moe").model.config.get_text_config().num_experts
        gate, up, down = (
            torch.stack([tensors.pop(f"{experts}.{e}.{x}_proj.weight") for e in range(count)])
            for x in ("gate", "up", "down")
        )
        tensors |= {f"{experts}.gate_up_proj": torch.cat([gate, up], 1), f"{experts}.down_proj": down}
    folder = rewritten(made("qwen4_moe").folder, tmp_path / "stacked", tensors)
    assert_expected_proposals(session_of(folder, draft="mtp", draft_tokens=2), made("qwen4_moe"))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("deepseek_v4", {"format": "nvfp4a16"}), ("mimo_v2_flash", {"scope": "mlp"}), ("qwen3_5_moe", {"format": "int4"})],
)
def test_a_releases_layer_runs_as_it_is_and_quantized(release, out, name, settings):
    quantize(release(name), out, quantize_mtp=True, device="cpu", **settings)
    for folder in (release(name), out):
        session = session_of(folder, draft="mtp")
        assert session.generate(PROMPTS, 4) == session_of(folder).generate(PROMPTS, 4) and session.proposed


def test_glm_flashs_layer_has_no_streams_and_changes_no_answer(tmp_path):
    source, layer = make_shrunk(tmp_path / "source", "glm5_next", index_n_heads=32), "model.language_model.layers."
    tensors = tensors_of(source)
    own = {k.removeprefix(f"{layer}1."): x.clone() for k, x in tensors.items() if k.startswith(f"{layer}1.")}
    own |= {f"{x}.weight": torch.ones(128) for x in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.eye(128, 256)
    folder = rewritten(source, tmp_path / "whole", tensors | {f"{layer}4.{k}": own[k] for k in own if "hc" not in k})
    with editing_json(folder / "config.json") as config:
        config["text_config"]["num_nextn_predict_layers"] = 1
    session = session_of(folder, draft="mtp", draft_tokens=2)
    assert session.generate(PROMPTS, 6) == session_of(source).generate(PROMPTS, 6) and session.proposed


def test_kimi_k3s_layer_goes_on_from_the_state_before_the_last_norm(tmp_path):
    source, layer = make_release(tmp_path / "source", "kimi_k3", quantized=False), "language_model.model.layers."
    tensors, found = tensors_of(source), []
    own = {k.removeprefix(f"{layer}2."): x.clone() for k, x in tensors.items() if k.startswith(f"{layer}2.")}
    own |= {f"{x}.weight": torch.ones(128) for x in ("enorm", "hnorm", "shared_head.norm")}
    own["eh_proj.weight"] = torch.randn(128, 256) / 8
    tensors |= {f"{layer}3.{key}": x for key, x in own.items() if "_res_" not in key}
    for name, norm in (("as it is", torch.ones(128)), ("other", torch.randn(128))):
        folder = rewritten(source, tmp_path / name, tensors | {"language_model.model.norm.weight": norm})
        session = session_of(folder, draft="mtp", draft_tokens=3)
        assert session.generate(PROMPTS, 5) == session_of(folder).generate(PROMPTS, 5) and session.proposed
        session._reserve(PROMPTS[1:], [32], session._proposer)
        states, _ = session.runner.prefill([SequenceChunk(0, 0, PROMPTS[1][:-1])], keep=True)
        found += session._proposer.propose([Text(0, 0, PROMPTS[1], 1, states)], 3)
    assert found[0] == found[1]


@pytest.mark.parametrize(("name", "kind"), [("deepseek_v4", "dspark"), ("qwen3_5_moe", "eagle3")])
def test_a_speculator_reads_these_families_too(made, tmp_path, name, kind):
    folder = make_draft(tmp_path, made(name).folder, kind)
    found = proposals_of(session_of(made(name).folder, draft=str(folder)), PROMPTS, made(name).answers)
    plain = PlainDraft(folder, made(name).model)
    assert max(relative_error(logits, plain.logits(*proposal)) for *proposal, logits in found) < 1e-4


def test_what_is_not_there_is_refused_under_its_name_on_disk(made, tmp_path):
    source = made("deepseek_v4").folder
    for key, message in (("e_proj", "has no MTP layer: mtp.0.e_proj.weight is"), ("hc_head_fn", "mtp.0.hc_head_fn is")):
        tensors = {name: x for name, x in tensors_of(source).items() if not name.startswith(f"mtp.0.{key}")}
        with pytest.raises(InputError, match=f"{message} missing"):
            generate(rewritten(source, tmp_path / key, tensors), "x", draft="mtp", device="cpu")


def test_a_method_is_no_draft_and_a_draft_is_no_model(toy, tmp_path):
    with pytest.raises(InputError, match="not a method such as 'EAGLE-3'"):
        generate(toy(), "x", draft="EAGLE-3", device="cpu")
    with pytest.raises(InputError, match="is a draft, not a model"):
        generate(make_draft(tmp_path, toy(), "eagle3"), "x", device="cpu")
