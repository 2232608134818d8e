"""What pruning loses: by each way to score the experts, against llm-compressor's REAP, and against fewer bits.

FOLDER and the evaluation are those of bench_calibration.py. `scores` reads no evaluation text: it scores on the first
half of the model's calibration text, and measures on the second halves of both calibration texts.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import expert_scores
import torch
from bench_calibration import GRANITE, SEQ_LEN
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from mlaquant import quantize, validate_all
from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.weights import module_of
from mlaquant.eval.metrics import kl_divergence, standard_error
from mlaquant.models import Role
from mlaquant.quantization.pruning import best_experts

SCORES_SEQ_LEN = 256
PYTHON, WIKITEXT = ("python-calib.txt", "python-eval.txt"), ("wikitext2-valid.txt", "wikitext2-test.txt")
ROWS = ["int4-g128", "int3-g128", "int4-g128:25%", "int2-g128"]
Row = list[str]


@dataclass(frozen=True)
class Benchmark:
    options: argparse.Namespace
    source: Path
    calibration: list[Path]
    """The model's own kind of text, and the other kind."""
    text: Path
    work: Path

    def scores(self) -> Iterator[Row]:
        """In brackets is the standard error of the difference from our score's KL."""
        model = AutoModelForCausalLM.from_pretrained(self.source, dtype=torch.float32, experts_implementation="eager")
        blocks, count = expert_scores.blocks_of(model.requires_grad_(False)), self.options.eval_samples
        architecture = open_checkpoint(locate(self.source)).architecture
        scores = expert_scores.scores(model, self._spread(self.calibration[0], 0, self.options.samples))
        held_out = torch.cat([self._spread(text, 1, count) for text in self.calibration]).split(4)
        expected = [model(ids).logits.log_softmax(-1) for ids in held_out]
        yield ["Pruned", "Score", *(text.name for text in self.calibration)]
        for share in self.options.shares:
            stay, kls = round((1 - share) * architecture.experts), {}
            for name, by_block in scores.items():
                kept = [best_experts(x, stay, architecture.router_groups) for x in by_block.tolist()]
                with expert_scores.keeping(blocks, kept):
                    got = (model(ids).logits.log_softmax(-1) for ids in held_out)
                    kls[name] = torch.cat(list(map(kl_divergence, expected, got))).view(2, count, -1).mean(2)
                pairs = zip(kls[name], kls[expert_scores.OURS], strict=True)
                yield [f"{share:.0%}", name, *(f"{x.mean():.4f} ({standard_error(x - ours):.4f})" for x, ours in pairs)]

    def peer(self) -> Iterator[Row]:
        """The peer's experts stay in BF16, and ours are rounded to INT8, which loses next to nothing."""
        yield ["Pruned", "Choice", "KL", "Standard error", "Above the one before"]
        rounding = {"format": "int8", "method": "rtn", "allow_unloadable": True}
        layers = open_checkpoint(locate(self.source)).architecture.layers
        for share in self.options.shares:
            folders = [self.work / f"{share}/mlaquant"]
            quantize(self.source, folders[0], prune=share, **rounding, **self._data)
            for name, at_once in {"reap-by-layer": 1, "reap-at-once": layers}.items():
                folders.append(pruned := self.work / f"{share}/{name}")
                if not (pruned / "tokenizer_config.json").exists():  # it is written last
                    run_peer(self.options.peer_python, pruned, self.source, share, at_once, *self._data.values())
            for _, x in self._measured(folders).ranked:
                loss, gap = x.require_validation(), x.behind.shown if x.behind else ""
                yield [f"{share:.0%}", x.name, f"{loss.kl:.4f}", f"{loss.kl_standard_error:.4f}", gap]

    def bits(self) -> Iterator[Row]:
        yield ["Format", "Pruned", "Bits", "KL", "Standard error", "Top-1", "Perplexity"]
        for row in self.options.rows:
            label, _, share = row.partition(":")
            name, _, group = label.partition("-g")
            settings = {"format": name, "group_size": int(group) if group else None, "prune": share or None}
            folder = self.work / row.replace(":", "-")
            quantize(self.source, folder, allow_unloadable=True, **settings, **self._data)
            loss = self._measured([folder]).checkpoints[0].require_validation()
            bits, rise = (
                16 * expert_bytes(folder) / expert_bytes(self.source),
                loss.perplexity / loss.reference_perplexity,
            )
            figures = (
                f"{loss.kl:.4f}",
                f"{loss.kl_standard_error:.4f}",
                f"{loss.top1_agreement:.1%}",
                f"{rise - 1:+.1%}",
            )
            yield [label, share, f"{bits:.2f}", *figures]

    @property
    def _data(self) -> dict:
        return {"calibration": self.calibration[0], "samples": self.options.samples, "seq_len": SEQ_LEN}

    def _measured(self, folders: list[Path]):
        return validate_all(folders, self.source, text=self.text, samples=self.options.eval_samples, seq_len=SEQ_LEN)

    def _spread(self, text: Path, half: int, count: int) -> torch.Tensor:
        """Sequences from all over one half of a text."""
        content, tokenizer = text.read_text(), AutoTokenizer.from_pretrained(self.source)
        step = len(content) // (2 * count)
        pieces = [content[step * index :][:step] for index in range(half * count, (half + 1) * count)]
        return torch.tensor([ids[:SCORES_SEQ_LEN] for ids in tokenizer(pieces, add_special_tokens=False).input_ids])


def run_peer(python: str, output: Path, *arguments: object) -> None:
    with output.with_name(f"{output.name}.log").open("w") as log:
        command = [python, Path(__file__).with_name("peer_prune.py"), output, *map(str, arguments)]
        subprocess.run(command, stdout=log, stderr=log, check=True)


def expert_bytes(folder: Path) -> int:
    """Of the routed experts, without those of the MTP layer."""
    model = open_checkpoint(locate(folder))
    return sum(x.nbytes for name, x in model.weights.items() if model.architecture.role(module_of(name)) is Role.EXPERT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["scores", "peer", "bits"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["tiny-mla", "granite"], default="tiny-mla")
    parser.add_argument("--samples", type=int, default=32)
    parser.add_argument("--eval-samples", type=int, default=16)
    parser.add_argument("--shares", type=float, nargs="+", default=[0.25, 0.5], help="for scores and peer")
    parser.add_argument("--rows", nargs="+", default=ROWS, metavar="LABEL[:SHARE]", help="for bits")
    parser.add_argument("--peer-python", default=".venv-peers/bin/python", help="see scripts/setup-peers")
    parser.add_argument("--work", type=Path, help="keep the outputs and logs here")
    options = parser.parse_args()
    granite, data = options.model == "granite", options.folder / "data"
    source = Path(snapshot_download(GRANITE)) if granite else options.folder / "models/tiny-mla"
    own, other = (WIKITEXT, PYTHON) if granite else (PYTHON, WIKITEXT)
    with tempfile.TemporaryDirectory() as scratch:
        (work := options.work or Path(scratch)).mkdir(exist_ok=True)
        benchmark = Benchmark(options, source, [data / own[0], data / other[0]], data / own[1], work)
        for number, row in enumerate(getattr(benchmark, options.table)()):
            print(f"| {' | '.join(row)} |", *([] if number else ["|---" * len(row) + "|"]), sep="\n", flush=True)


if __name__ == "__main__":
    main()
