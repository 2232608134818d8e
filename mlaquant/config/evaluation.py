"""The options of `validate`."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from mlaquant.config.data import Data, parse_data
from mlaquant.config.gates import EVERY_TASK, Gates
from mlaquant.config.general import DeviceConfig, TrustConfig
from mlaquant.config.generation import RuntimeConfig
from mlaquant.config.options import Config, File, Section, flag_of, option, parse_tokens
from mlaquant.utils.errors import InputError

DATA_HELP = "a text, JSON Lines, JSON, CSV or Parquet file, or a Hub data set org/name[:subset][#split]"
EVAL_SAMPLES, SEQ_LEN = 32, 2048
REPLY_SEQ_LEN = 256
DECODE_SAMPLES, DECODE_TOKENS = 16, 32
TASK_SAMPLES = 200
LONG_SAMPLES, LONG_TOKENS = 32, 8192
_BUILT_IN_TASKS = "arithmetic,json"


def _report(suffix: str, help: str) -> Any:
    return option(Section.REPORTS, help, metavar=f"FILE.{suffix}", blank=False)


@dataclass(frozen=True, kw_only=True)
class MetricsConfig(Config):
    """What is measured, judged and reported. A recipe has these under the same names."""

    gates: Gates = option(None, default=Gates(), parse=lambda _, value: Gates.from_mapping(value))
    smoke_test: bool = option(
        Section.VALIDATION,
        "Measure only on a short built-in text, which is quick but allows no push.",
        default=False,
        negatable=True,
    )
    report: str | None = _report("html", "Write a report that needs no network. It quotes the text.")
    junit: str | None = _report("xml", "Write the gates as JUnit XML.")
    summary: str | None = _report("md", 'Write a Markdown summary, such as "$GITHUB_STEP_SUMMARY".')
    decode: bool = option(
        Section.DECODING,
        "Also measure KL step by step, through the KV cache. --draft implies it.",
        default=False,
        negatable=True,
    )
    decode_samples: int | None = option(
        Section.DECODING, f"Prompts to cut from the text. [default: {DECODE_SAMPLES}]", ge=1
    )
    decode_tokens: int | None = option(Section.DECODING, f"Steps to decode from each. [default: {DECODE_TOKENS}]", ge=1)
    decode_context: int | None = option(
        Section.DECODING,
        "Tokens that the longest prompt and its steps reach, such as 32k. [default: one sequence, and the steps]",
        metavar="TOKENS",
        parse=parse_tokens,
    )
    long_answers: bool = option(
        Section.DECODING,
        "Sample long answers from both models, and count those that loop or never end.",
        default=False,
        negatable=True,
    )
    long_samples: int | None = option(Section.DECODING, f"Long answers to sample. [default: {LONG_SAMPLES}]", ge=1)
    long_tokens: int | None = option(
        Section.DECODING,
        f"The longest of them. [default: {LONG_TOKENS}, or the model's context]",
        metavar="TOKENS",
        parse=parse_tokens,
    )
    tasks: bool | Sequence[str] = option(
        Section.TASKS,
        "Score both models on arithmetic, json, or a JSON Lines, JSON, CSV or Parquet file. "
        "With no value: arithmetic and json.",
        default=(),
        metavar="[NAME|FILE]",
        bare=_BUILT_IN_TASKS,
    )
    task_samples: int | None = option(
        Section.TASKS, f"The most problems of each task. [default: {TASK_SAMPLES} generated; all of a file]", ge=1
    )
    task_max_tokens: int | None = option(
        Section.TASKS, "The longest reply. [default: 12 to 512, by the kind of problem]", ge=1
    )


@dataclass(frozen=True, kw_only=True)
class EvalConfig(RuntimeConfig, MetricsConfig, DeviceConfig, TrustConfig):
    text: Sequence[Data] | None = option(
        Section.VALIDATION,
        f"What to measure on: {DATA_HELP}. [default: the reference's own replies, and a short built-in text]",
        metavar="DATA",
        parse=parse_data,
    )
    column: str | None = option(
        Section.VALIDATION, "The field of the records that holds the text or the chat.", metavar="NAME"
    )
    samples: int | None = option(
        Section.VALIDATION, f"Sequences of the text to use. [default: up to {EVAL_SAMPLES}]", ge=1
    )
    seq_len: int | None = option(Section.VALIDATION, f"Tokens in a sequence. [default: {SEQ_LEN}]", ge=2)
    seed: int = option(Section.VALIDATION, "Shuffles the records, and seeds the replies and tasks.", default=0, ge=0)
    save_logits: str | None = option(
        Section.SERVER, "Store both models' answers, for --load-logits. Implies --decode.", metavar="FILE"
    )
    load_logits: str | None = option(
        Section.SERVER, "Stored answers for --endpoint, in place of both models.", metavar="FILE"
    )
    endpoint: str | None = option(
        Section.SERVER,
        "Compare an OpenAI-compatible server that runs the checkpoint. A key is read from MLAQUANT_API_KEY. "
        "Implies --decode.",
        metavar="URL",
    )
    endpoint_model: str | None = option(
        Section.SERVER, "The model to ask for, if the server has several.", metavar="NAME"
    )
    max_distance: float | None = option(
        Section.SERVER,
        "How far the server may be from the runtime, on the same file. [default: from the file's own distance]",
        ge=0,
        le=1,
    )
    cache: bool | File = option(None, default=True, parse=lambda _, value: value)
    """A folder for the reference's results, True for the usual one, or False."""

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """From the keywords of `validate`, where a gate may stand beside the others. Refuses one without effect."""
        given = {key: value for key, value in keywords.items() if value is not None}
        loose = {key: given.pop(key) for key in Gates.options() if key in given}
        gates = Gates.from_mapping(given.get("gates")).override(loose)
        config = super().of(given | {"gates": gates})._with_implied()
        config._require_effect(given)
        return config

    @property
    def uses_runtime(self) -> bool:
        return bool(self.decode or self.tasks or self.long_answers)

    def _with_implied(self) -> Self:
        """A gate turns on the measurement that it needs."""
        draft, tasks, long_answers = self.draft, self.tasks, self.long_answers
        if self.load_logits is None:
            long_answers |= self.gates.max_unfinished_increase is not None
            if draft is None and self.gates.needs_draft:
                draft = "mtp"
            if not tasks:
                names = sorted(self.gates.task_names, key=lambda name: name == EVERY_TASK)
                tasks = [_BUILT_IN_TASKS if name == EVERY_TASK else name for name in names]
        decode = self.decode or any(x is not None for x in (draft, self.save_logits, self.endpoint))
        return replace(self, draft=draft, tasks=tasks, decode=decode, long_answers=long_answers)

    def _require_effect(self, given: Collection[str]) -> None:
        def refuse(names: Iterable[str], reason: str) -> None:
            for name in names:
                if name in given:
                    raise InputError(f"{flag_of(name)} {reason}.")

        of_decode, of_runtime = ("decode_samples", "decode_tokens", "decode_context"), RuntimeConfig.options()
        if self.gates.max_regression is not None and self.gates.baseline is None:
            raise InputError("--max-regression needs --baseline.")
        if self.smoke_test and self.text is not None:
            raise InputError("--smoke-test measures only on the built-in text. Drop it, or the text that is given.")
        if not self.decode:
            refuse(of_decode, "needs --decode")
        if not self.tasks:
            refuse(("task_samples", "task_max_tokens"), "needs --tasks")
        if not self.long_answers:
            refuse(("long_samples", "long_tokens"), "needs --long-answers")
        if not self.uses_runtime:
            refuse(of_runtime, "needs --decode or --tasks, or --long-answers")
        if self.endpoint is None:
            refuse(("load_logits", "endpoint_model", "max_distance"), "needs --endpoint")
        if self.load_logits is not None:
            unused = ["text", "column", "samples", "seq_len", "save_logits", *of_decode, *of_runtime]
            unused += [name for name in ("tasks", "long_answers", "seed", "smoke_test") if getattr(self, name)]
            refuse(unused, "has no effect with --load-logits, which loads no model")
        if self.text is None:
            refuse(["decode_context"], "needs a text to cut long prompts from: --text, or --eval-text in 'quantize'")
