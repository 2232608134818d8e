"""Compare the logits of our EAGLE-3, DFlash and DSpark, and of the tests' reference, with the `speculators` package's.

The package loads each toy of tests/helpers/speculators.py and saves it again, and we decode with what it saved. Its own
forward pass then scores every proposal. benchmarks/peer_speculators.py says how to install it.
"""

import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "benchmarks")]

from peer_speculators import import_speculators  # noqa: E402

from tests.helpers.oracles import relative_error  # noqa: E402
from tests.helpers.runtime_toys import PROMPTS, case, session_of  # noqa: E402
from tests.helpers.speculators import DRAFTS, PlainDraft, make_draft, proposals_of, states_between_layers  # noqa: E402
from tests.helpers.toys import make_toy, tensors_of  # noqa: E402

TOLERANCE = 1e-5


class Scored(Exception):
    """Carries the logits out of the package's forward pass, which would give only their loss."""


def leave(logits, *_, **__):
    raise Scored(logits[0])


def package_logits(draft, model, tokens, proposed):
    """The package is trained by teacher forcing, so the proposed tokens go on the end of the text."""
    kind, anchor = draft.config.speculators_model_type, len(tokens) - 1
    text = tokens + proposed + [0] * getattr(draft, "block_size", 0)
    states = states_between_layers(model, text)
    given = torch.cat([states[x] for x in draft.target_layer_ids], 1)[None]
    ids, documents = torch.tensor([text]), torch.zeros(1, len(text), dtype=torch.long)
    if kind == "eagle3":
        found = []
        hook = draft.lm_head.register_forward_hook(lambda _, __, logits: found.append(logits[0, anchor - 1]))
        draft(given[:, :-1], ids[:, 1:], documents[:, 1:], ttt_steps=len(proposed))
        hook.remove()
        return torch.stack(found)
    with patch(f"speculators.models.{kind}.core.compute_metrics", leave):
        try:
            draft(given, ids, torch.arange(len(text))[None] == anchor, states[-1][None], documents, max_anchors=1)
        except Scored as scored:
            return scored.args[0][int(not draft.config.sample_from_anchor) :][: len(proposed)]


@torch.no_grad()
def main():
    speculators, failed = import_speculators(), False
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        made = case(make_toy(root / "model"))
        for name in DRAFTS:
            written, saved = make_draft(root / name, made.source, name), root / f"{name}-saved"
            config = speculators.SpeculatorModelConfig.from_pretrained(written)
            config.transformer_layer_config._attn_implementation = "sdpa"
            draft = speculators.SpeculatorModel.from_pretrained(written, config=config, dtype=torch.float32).eval()
            draft.save_pretrained(saved)
            assert tensors_of(saved).keys() == tensors_of(written).keys()
            if "lm_head.weight" not in tensors_of(saved):  # it took the source's, and the model is quantized
                draft.lm_head.weight.copy_(made.model.lm_head.weight)
            plain, ours, reference = PlainDraft(written, made.model), [], []
            session = session_of(made.folder, draft=str(saved), batch_size=3)
            for tokens, proposed, logits in proposals_of(session, PROMPTS, made.answers):
                expected = package_logits(draft, made.model, tokens, proposed)
                ours.append(relative_error(logits, expected))
                reference.append(relative_error(plain.logits(tokens, proposed), expected))
            print(f"{name}: {len(ours)} proposals, ours {max(ours):.1e}, the tests' reference {max(reference):.1e}")
            failed |= not all(error < TOLERANCE for error in ours + reference)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
