"""Train small drafts, and measure their acceptance before and after quantizing: the table in docs/benchmarks.md.

The drafts are the `speculators` package's own models, with its own loss; peer_speculators.py says how to install it.
They learn from the unquantized model's greedy answers to pieces of TRAIN_TEXT. They are kept in FOLDER with the
quantized models, and only missing ones are trained. Acceptance is what `validate --draft` reports, on prompts from
EVAL_TEXT, here in groups for an error. For a quantized model, that is the error of its difference from the first row.
"""

import argparse
import time
from pathlib import Path

import torch
from peer_speculators import import_speculators
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config

from mlaquant import quantize
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.config.generation import RuntimeConfig
from mlaquant.eval.metrics import standard_error
from mlaquant.runtime.session import open_session
from mlaquant.utils.devices import resolve_device

PROMPT, ANSWER, GROUPS, DRAFT_TOKENS, ANCHORS = 64, 64, 8, 3, 48
KINDS = {
    "eagle3": {"norm_before_residual": True, "ttt_steps": DRAFT_TOKENS},
    "dflash": {"block_size": DRAFT_TOKENS + 1, "mask_token_id": 0},
    "dspark": {"block_size": DRAFT_TOKENS, "mask_token_id": 0, "markov_rank": 64},
}
QUANTIZED = {"nvfp4-experts": {}, "nvfp4-all": {"scope": "all"}}


def prompts_of(source: Path, text: Path, count: int) -> list[list[int]]:
    ids = AutoTokenizer.from_pretrained(source)(text.read_text(), verbose=False).input_ids
    return [ids[start : start + PROMPT] for start in torch.linspace(0, len(ids) - PROMPT, count).int().tolist()]


def session_of(model: Path, device: torch.device, **options: object):
    return open_session(open_checkpoint(locate(model)), device, RuntimeConfig(batch_size=128, **options))


@torch.no_grad()
def training_data(options: argparse.Namespace) -> tuple[torch.Tensor, dict[int, torch.Tensor]]:
    """The texts, and the states after the model's first, middle and last layers, by the number of layers passed."""
    prompts, device = prompts_of(options.source, options.train_text, options.texts), options.device
    with session_of(options.source, device) as session:
        answers = session.generate(prompts, ANSWER)
    ids = torch.tensor([x + y for x, y in zip(prompts, answers, strict=True)], device=device)
    model = AutoModelForCausalLM.from_pretrained(options.source, dtype=torch.float32).model.to(device)
    states = {x: [] for x in sorted({1, len(model.layers) // 2, len(model.layers)})}
    for passed, own in states.items():
        model.layers[passed - 1].register_forward_hook(lambda _, __, output, own=own: own.append(output))
    for some in ids.split(16):
        model(some, use_cache=False)
    return ids, {passed: torch.cat(own) for passed, own in states.items()}


def new_draft(kind: str, source: Path, ids: torch.Tensor, layer_ids: list[int]) -> torch.nn.Module:
    """One layer, with a head for the commoner half of the vocabulary."""
    model = open_checkpoint(locate(source))
    hidden, vocab_size = model.architecture.hidden, model.text_config["vocab_size"]
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": hidden // 4}
    kept = ids.flatten().cpu().bincount(minlength=vocab_size).topk(vocab_size // 2).indices.sort().values
    registry = import_speculators().SpeculatorModel.registry
    return registry[kind].from_training_args(
        Qwen3Config(vocab_size=vocab_size, hidden_size=hidden, intermediate_size=2 * hidden, **sizes),
        t2d=torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, kept, True),
        d2t=kept - torch.arange(len(kept)),
        draft_vocab_size=len(kept),
        verifier_name_or_path=str(source),
        target_layer_ids=layer_ids,
        draft_attn_impl="sdpa",
        **KINDS[kind],
    )


def train(kind: str, ids: torch.Tensor, states: dict[int, torch.Tensor], options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    draft, steps, batch = (
        new_draft(kind, options.source, ids, list(states)).to(ids.device),
        options.steps,
        options.batch,
    )
    settings = {"loss_fn": "kl_div", "loss_implementation": "eager", "ttt_step_loss_decay": 1.0}
    arguments, _ = draft.get_trainer_kwargs(max_anchors=ANCHORS * batch, **settings, **KINDS[kind])
    optimizer = torch.optim.AdamW([x for x in draft.parameters() if x.requires_grad], betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps, pct_start=0.1, cycle_momentum=False)
    shift, began = int(kind == "eagle3"), time.process_time()  # it pairs a state with the next token
    length = ids.shape[1] - shift
    documents = torch.arange(batch, device=ids.device).repeat_interleave(length)[None]  # the texts lie end to end
    for chosen in torch.randint(len(ids), (steps, batch)).to(ids.device):
        _, loss, _ = draft(
            hidden_states=torch.cat([x[chosen, :length] for x in states.values()], 2).flatten(0, 1)[None],
            input_ids=ids[chosen, shift:].reshape(1, -1),
            document_ids=documents,
            loss_mask=torch.ones_like(documents, dtype=torch.bool),
            verifier_last_hidden_states=states[max(states)][chosen, shift:].flatten(0, 1)[None],
            **arguments,
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    draft.to("cpu", torch.bfloat16).save_pretrained(options.folder / kind)
    print(f"Trained {kind} in {time.process_time() - began:.0f} CPU seconds", flush=True)


def acceptance(session, prompts: list[list[int]]) -> tuple[torch.Tensor, list[list[int]]]:
    """The accepted and the proposed tokens of each group, and the answers."""
    counts, answers = [], [[] for _ in prompts]
    for group in range(GROUPS):
        session.accepted = session.proposed = 0
        answers[group::GROUPS] = session.generate(prompts[group::GROUPS], ANSWER)
        counts.append((session.accepted, session.proposed))
    return torch.tensor(counts, dtype=torch.float64).T, answers


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "train_text", "eval_text", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device", type=resolve_device, default="cpu")
    parser.add_argument("--texts", type=int, default=512, help="to train on")
    parser.add_argument("--steps", type=int, default=1000, help="for each draft")
    parser.add_argument("--batch", type=int, default=1, help="the texts in a step")
    parser.add_argument("--prompts", type=int, default=96, help=f"to measure on, in {GROUPS} groups")
    parser.add_argument("--drafts", nargs="+", default=["mtp", *KINDS], choices=["mtp", *KINDS])
    parser.add_argument("--rows", nargs="*", default=list(QUANTIZED), choices=QUANTIZED)
    if (options := parser.parse_args()).prompts < GROUPS:
        parser.error(f"--prompts must be at least {GROUPS}")
    return options


def main() -> None:
    options = parse()
    source, folder, device = options.source, options.folder, options.device
    if missing := [x for x in options.drafts if x != "mtp" and not (folder / x).exists()]:
        import_speculators()
        data = training_data(options)
        with torch.compiler.set_stance("force_eager"):  # the package would compile its models on a GPU
            for kind in missing:
                train(kind, *data, options)

    prompts, reference = prompts_of(source, options.eval_text, options.prompts), {}
    print("| Model |", " | ".join(options.drafts), "| Answers that a draft changed |")
    for row in [None, *options.rows]:
        model, cells, changed = folder / row if row else source, [], 0
        if row:
            quantize(source, model, device=str(device), format="nvfp4a16", method="search", **QUANTIZED[row])
        with session_of(model, device) as session:
            expected = session.generate(prompts, ANSWER)
        for kind in options.drafts:
            draft = kind if kind == "mtp" else str(folder / kind)
            with session_of(model, device, draft=draft, draft_tokens=DRAFT_TOKENS) as session:
                (accepted, proposed), answers = acceptance(session, prompts)
            changed += sum(x != y for x, y in zip(answers, expected, strict=True))
            shares = accepted / proposed
            error = standard_error(shares - reference[kind] if row else reference.setdefault(kind, shares))
            cells.append(f"{accepted.sum() / proposed.sum():.1%} ({100 * error:.1f})")
        print(f"| {row or 'unquantized'} |", " | ".join(cells), f"| {changed} |", flush=True)


if __name__ == "__main__":
    main()
