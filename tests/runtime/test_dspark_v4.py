"""The DSpark in a DeepSeek V4's checkpoint. Its layers are those of a second model, which transformers runs."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import rms_norm

from mlaquant import InputError, generate, quantize
from tests.helpers.oracles import relative_error
from tests.helpers.releases import judge, make_release
from tests.helpers.runtime_toys import greedy, random_prompts, session_of
from tests.helpers.speculators import proposals_of
from tests.helpers.toys import editing, editing_json, tensors_of

BLOCK, NOISE, TARGETS, WINDOW = 4, 7, [0, 2], 16
PROMPTS = random_prompts(3, 27)
SHAPES = {"0.main_proj": (128, 256), "0.main_norm": (128,)}
SHAPES |= {f"1.markov_head.markov_w{x}": (320, 32) for x in "12"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("dspark")
    sizes = {"num_hidden_layers": 2, "compress_ratios": [0, 0, 0], "num_hash_layers": 0}
    second, folder = (make_release(root / x, "deepseek_v4", False, **y) for x, y in (("second", sizes), ("whole", {})))
    model, own = judge(folder), {f"mtp.{x}.weight": torch.randn(y).mul(0.2).bfloat16() for x, y in SHAPES.items()}
    with editing(second) as tensors:
        tensors |= {key: x for key, x in tensors_of(folder).items() if key in ("embed.weight", "head.weight")}
    for key, x in tensors_of(second).items():
        if key.startswith(("layers.", "norm.", "hc_head")):
            own[key.replace("layers.", "mtp.") if key.startswith("layers.") else f"mtp.1.{key}"] = x
    with editing(folder) as tensors:
        for key in [key for key in tensors if key.startswith("mtp.")]:
            del tensors[key]
        tensors |= own
    with editing_json(folder / "config.json") as config:
        config |= {"dspark_block_size": BLOCK, "dspark_noise_token_id": NOISE, "dspark_markov_rank": 32}
        config |= {"dspark_target_layer_ids": TARGETS, "compress_ratios": [0, 4, 128, 0, 0]}
    parts = [own[f"mtp.{x}.weight"].float() for x in SHAPES]
    return SimpleNamespace(folder=folder, model=model, second=judge(second), parts=parts)


@torch.no_grad()
def expected_logits(made, tokens, proposed):
    """The text's positions hold the model's states as each attention's input, and the block follows them."""
    (proj, norm, w1, w2), found, known = made.parts, [], len(tokens) - 1
    layers = made.model.get_decoder().layers
    hooks = [layers[x].register_forward_hook(lambda *x: found.append(x[2][0].mean(1))) for x in TARGETS]
    made.model(torch.tensor([tokens[:-1]]), use_cache=False)
    states = rms_norm(torch.cat(found, 1) @ proj.T, norm.shape, norm, made.model.config.rms_norm_eps)
    mask = torch.zeros(1, 1, known + BLOCK, known + BLOCK)
    mask[..., : max(0, known - WINDOW)] = -torch.inf

    def with_states(_, given, named):
        inputs = torch.cat([states[None], named["hidden_states"][:, known:]], 1)
        return given, named | {"hidden_states": inputs, "attention_mask": {"sliding_attention": mask}}

    hooks += [x.self_attn.register_forward_pre_hook(with_states, with_kwargs=True) for x in made.second.model.layers]
    logits = made.second(torch.tensor([tokens + [NOISE] * (BLOCK - 1)]), use_cache=False).logits[0, known:]
    for hook in hooks:
        hook.remove()
    return logits[: len(proposed)] + w1[[tokens[-1], *proposed[:-1]]] @ w2.T


@pytest.mark.parametrize("options", [{}, {"draft_tokens": 2, "gpu_experts": 1}], ids=str)
def test_logits_equal_those_of_transformers_layers(made, options, request):
    answers = [greedy(made.model, x, 7) for x in PROMPTS]
    request.getfixturevalue("poisoned")
    for tokens, proposed, logits in proposals_of(session_of(made.folder, draft="mtp", **options), PROMPTS, answers):
        assert len(proposed) == options.get("draft_tokens", BLOCK) and proposed == logits.argmax(1).tolist()
        assert relative_error(logits, expected_logits(made, tokens, proposed)) < 1e-4


def test_a_quantized_model_keeps_its_draft(made, out):
    quantize(made.folder, out)
    session = session_of(out, draft="mtp")
    assert session.generate(PROMPTS, 4) == session_of(out).generate(PROMPTS, 4) and session.proposed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("no_fallback", "poisoned")
def test_replayed_proposals_equal_eager_ones(made):
    found = {True: [], False: []}
    for use_graphs, own in found.items():
        session = session_of(made.folder, torch.device("cuda:0"), draft="mtp")
        proposer, session.runner.use_graphs = session._proposer, use_graphs
        proposer.propose = lambda *given, own=own, propose=proposer.propose: own.append(propose(*given)) or own[-1]
        session.generate(PROMPTS, 12)
        assert any(x.graph for x in proposer.passes.values()) == use_graphs
    assert found[True] == found[False]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"dspark_target_layer_ids": [0, 3]}, {}, "stay below 3"),
        ({"dspark_noise_token_id": 320}, {}, "outside the vocabulary"),
        ({"dspark_markov_rank": None}, {}, "dspark_markov_rank"),
        ({}, {"draft_tokens": 5}, "holds 4 tokens"),
        ({}, {}, "mtp.1.markov_head.markov_w2.weight is missing"),
    ],
)
def test_a_draft_that_cannot_run_is_refused(made, out, change, options, message):
    with editing_json(shutil.copytree(made.folder, out) / "config.json") as config:
        config |= change
    if "missing" in message:
        with editing(out) as tensors:
            del tensors[message.split()[0]]
    with pytest.raises(InputError, match=message):
        generate(out, "x", draft="mtp", device="cpu", **options)
