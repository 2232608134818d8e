"""Quantized toys beside transformers' model of their decoded weights, for the runtime's tests."""

import shutil
from functools import cache
from types import SimpleNamespace

import torch

from mlaquant import quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.generation import RuntimeConfig
from mlaquant.runtime.session import load_session
from mlaquant.utils.distributed import Ranks
from tests.helpers.oracles import decoded, whole_model, with_weights
from tests.helpers.releases import FOUR_BIT, RUNNABLE, judge
from tests.helpers.toys import FAMILIES, MLA, add_mtp_layer

CPU = torch.device("cpu")
NEW_TOKENS = 12
FORMATS = [{}, {"format": "int4"}, {"layout": "compressed-tensors"}]


def random_prompts(*lengths):
    return [torch.randint(1, 256, (n,), generator=torch.Generator().manual_seed(n)).tolist() for n in lengths]


PROMPTS = random_prompts(1, 58, 130, 7)
"""One crosses a page while it is answered, and one leaves ranks without a token."""


@cache
def case(source, **settings):
    """The families take turns at the formats. Every linear is quantized, `kv_b_proj` too."""
    family, name = open_checkpoint(locate(source)).config["model_type"], f"{source}-{abs(hash(str(settings)))}"
    latent = MLA.keys() <= FAMILIES[family].keys()
    given = (
        add_mtp_layer(shutil.copytree(source, source.with_name(f"{source.name}-mtp"), dirs_exist_ok=True))
        if has_mtp(family)
        else source
    )
    settings = settings or FORMATS[list(FAMILIES).index(family) % 3] | {
        "scope": "all",
        "include": ["*kv_b_proj"] * latent,
    }
    folder = source.with_name(name.rpartition("/")[2])
    quantize(given, folder, device="cpu", **settings)
    model = with_weights(whole_model(source), decoded(folder))
    return SimpleNamespace(source=source, folder=folder, model=model, answers=[greedy(model, x) for x in PROMPTS])


@cache
def released(source, name):
    """A release's toy and our output of it, each beside transformers' model of its decoded weights."""
    settings = {"format": FOUR_BIT[name]} if name in FOUR_BIT else FORMATS[RUNNABLE.index(name) % 3]
    folder = source.with_name(f"{source.name}-output")
    quantize(source, folder, device="cpu", scope="all", allow_unloadable=True, **settings)
    return [SimpleNamespace(source=source, folder=x, model=judge(x)) for x in (source, folder)]


def has_mtp(family):
    return "n_shared_experts" in FAMILIES[family]


def greedy(model, prompt, count=NEW_TOKENS):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(logits_of(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]


def logits_of(model, tokens):
    return model(torch.tensor([tokens], device=model.device), use_cache=False).logits[0].float().cpu()


def session_of(folder, device=CPU, ranks=None, as_reference=False, **options):
    checkpoint = open_checkpoint(locate(folder))
    return load_session(checkpoint, device, RuntimeConfig(**options), ranks or Ranks(), as_reference=as_reference)


def followed(session, prompts, continuations):
    """The logits of every step, in the order of `expected_logits`."""
    steps = {(index, step): logits.cpu() for index, step, logits in session.follow(prompts, continuations)}
    return torch.stack([steps[key] for key in sorted(steps)])


def expected_logits(model, prompts, continuations):
    return torch.cat([logits_of(model, x + y)[len(x) - 1 : -1] for x, y in zip(prompts, continuations, strict=True)])
