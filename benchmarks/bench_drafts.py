"""Train small drafts, and measure their acceptance before and after quantizing: the table in docs/benchmarks.md.

The drafts are the `speculators` package's own models, with its own loss; peer_speculators.py says how to install it.
They learn from the unquantized model's greedy answers to pieces of TRAIN_TEXT, and are kept in FOLDER with the
quantized models. Acceptance is what `validate --draft` reports, on prompts from EVAL_TEXT, here in groups for an error.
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

PROMPT, ANSWER, TRAIN_TEXTS, GROUPS, GROUP_SIZE, DRAFT_TOKENS = 64, 64, 512, 8, 12, 3
STEPS = {"eagle3": 800, "dflash": 1400, "dspark": 1400}
OPTIONS = {
    "eagle3": {"norm_before_residual": True, "ttt_steps": DRAFT_TOKENS},
    "dflash": {"block_size": DRAFT_TOKENS + 1, "mask_token_id": 0},
    "dspark": {"block_size": DRAFT_TOKENS, "mask_token_id": 0, "markov_rank": 64},
}
QUANTIZED = {"nvfp4-experts": {}, "int4-all": {"scope": "all", "format": "int4"}}
CPU = torch.device("cpu")


def prompts_of(source: Path, text: Path, count: int) -> list[list[int]]:
    ids = AutoTokenizer.from_pretrained(source)(text.read_text(), verbose=False).input_ids
    return [ids[start : start + PROMPT] for start in torch.linspace(0, len(ids) - PROMPT, count).int().tolist()]


def session_of(model: Path, **options: object):
    return open_session(open_checkpoint(locate(model)), CPU, RuntimeConfig(batch_size=128, **options))


@torch.no_grad()
def training_data(source: Path, text: Path) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The texts, and the output of each of the model's layers."""
    prompts = prompts_of(source, text, TRAIN_TEXTS)
    with session_of(source) as session:
        ids = torch.tensor([x + y for x, y in zip(prompts, session.generate(prompts, ANSWER), strict=True)])
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).model
    outputs = [[] for _ in model.layers]
    for layer, own in zip(model.layers, outputs, strict=True):
        layer.register_forward_hook(lambda _, __, output, own=own: own.append(output))
    for some in ids.split(8):
        model(some, use_cache=False)
    return ids, list(map(torch.cat, outputs))


def train(kind: str, source: Path, ids: torch.Tensor, outputs: list[torch.Tensor], folder: Path) -> None:
    """One layer, fed from the model's first, middle and last, with a head for the commoner half of the vocabulary."""
    speculators, model, layers = import_speculators(), open_checkpoint(locate(source)), len(outputs)
    hidden, vocab_size = model.architecture.hidden, model.text_config["vocab_size"]
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": hidden // 4}
    config = Qwen3Config(vocab_size=vocab_size, hidden_size=hidden, intermediate_size=2 * hidden, **sizes)
    kept = ids.flatten().bincount(minlength=vocab_size).topk(vocab_size // 2).indices.sort().values
    layer_ids = sorted({1, layers // 2, layers})
    torch.manual_seed(0)
    draft = speculators.SpeculatorModel.registry[kind].from_training_args(
        config,
        t2d=torch.zeros(vocab_size, dtype=torch.bool).index_fill_(0, kept, True),
        d2t=kept - torch.arange(len(kept)),
        draft_vocab_size=len(kept),
        verifier_name_or_path=str(source),
        target_layer_ids=layer_ids,
        draft_attn_impl="sdpa",
        **OPTIONS[kind],
    )
    settings = {"loss_fn": "kl_div", "loss_implementation": "eager", "ttt_step_loss_decay": 1.0, "max_anchors": 48}
    arguments, _ = draft.get_trainer_kwargs(**settings, **OPTIONS[kind])
    optimizer = torch.optim.AdamW([x for x in draft.parameters() if x.requires_grad], betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS[kind], pct_start=0.1, cycle_momentum=False)
    shift, began = int(kind == "eagle3"), time.process_time()  # it pairs a state with the next token
    for index in torch.randint(len(ids), (STEPS[kind], 1)):
        text = ids[index, shift:]
        _, loss, _ = draft(
            hidden_states=torch.cat([outputs[x - 1][index, : text.shape[1]] for x in layer_ids], 2),
            input_ids=text,
            document_ids=torch.zeros_like(text),
            loss_mask=torch.ones_like(text, dtype=torch.bool),
            verifier_last_hidden_states=outputs[-1][index, shift:],
            **arguments,
        )
        loss.backward()
        torch.nn.utils.clip_grad_norm_(draft.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    draft.to(torch.bfloat16).save_pretrained(folder)
    print(f"Trained {kind} in {time.process_time() - began:.0f} CPU seconds", flush=True)


def acceptance(model: Path, draft: str, prompts: list[list[int]], expected: list[list[int]]) -> torch.Tensor:
    """The accepted and the proposed tokens of each group. The answers must be those without a draft."""
    counts = []
    with session_of(model, draft=draft, draft_tokens=DRAFT_TOKENS) as session:
        for group in range(GROUPS):
            session.accepted = session.proposed = 0
            answers = session.generate(prompts[group::GROUPS], ANSWER)
            if changed := sum(x != y for x, y in zip(answers, expected[group::GROUPS], strict=True)):
                print(f"{draft} changed {changed} answers of {model.name}")
            counts.append((session.accepted, session.proposed))
    return torch.tensor(counts, dtype=torch.float64).T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "train_text", "eval_text", "folder"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--drafts", nargs="+", default=["mtp", *STEPS], choices=["mtp", *STEPS])
    parser.add_argument("--rows", nargs="*", default=list(QUANTIZED), choices=QUANTIZED)
    options = parser.parse_args()
    source, folder = options.source, options.folder
    if missing := [x for x in options.drafts if x != "mtp" and not (folder / x).exists()]:
        import_speculators()
        data = training_data(source, options.train_text)
        for kind in missing:
            train(kind, source, *data, folder / kind)

    prompts, reference = prompts_of(source, options.eval_text, GROUPS * GROUP_SIZE), {}
    print("| Model |", " | ".join(options.drafts), "|")
    for row in [None, *options.rows]:
        model, cells = folder / row if row else source, []
        if row:
            quantize(source, model, device="cpu", method="search", **QUANTIZED[row])
        with session_of(model) as session:
            expected = session.generate(prompts, ANSWER)
        for kind in options.drafts:
            accepted, proposed = acceptance(model, kind if kind == "mtp" else str(folder / kind), prompts, expected)
            shares = accepted / proposed
            error = standard_error(shares - reference[kind] if row else reference.setdefault(kind, shares))
            cells.append(f"{accepted.sum() / proposed.sum():.1%} ± {100 * error:.1f}")
        print(f"| {row or 'unquantized'} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
