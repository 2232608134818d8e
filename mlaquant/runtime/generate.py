"""Answering a prompt with the built-in runtime."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import TextStreamer

from mlaquant.checkpoint.location import locate
from mlaquant.checkpoint.reader import open_checkpoint
from mlaquant.checkpoint.split_reader import is_split_root, open_rank
from mlaquant.config.generation import GenerateConfig, RuntimeConfig
from mlaquant.config.options import File, keywords_from
from mlaquant.data.tokenizer import chat_template_errors, end_tokens, load_tokenizer
from mlaquant.runtime.batching import check_prompt
from mlaquant.runtime.model_config import Limits
from mlaquant.runtime.sampling import SamplingParams
from mlaquant.runtime.session import open_session
from mlaquant.runtime.worker import join_torchrun
from mlaquant.utils.devices import resolve_device
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import Progress
from mlaquant.utils.torchrun import launched_rank

_DECODE_OPTIONS: dict[str, Any] = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str
    token_ids: list[int]
    """The new tokens, with the end token if there was one."""
    prompt_tokens: int
    stopped_by: Literal["end_token", "max_tokens", "context"]
    draft_acceptance: float | None
    """The share of proposed tokens that the model accepted; None if none was proposed."""
    cached_tokens_per_rank: list[int]
    """At the end. The last new token is never cached."""
    first_token_seconds: float
    tokens_per_second: float | None
    """After the first token. On a GPU, both times include compiling any kernel that Triton has not cached."""
    device: str


class _Streamer(TextStreamer):
    """It holds text back until characters and words are whole."""

    def __init__(self, tokenizer: Any, on_text: Callable[[str], None]) -> None:
        super().__init__(tokenizer, **_DECODE_OPTIONS)
        self._on_text = on_text

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if text:
            self._on_text(text)


@keywords_from(GenerateConfig)
def generate(
    checkpoint: File,
    prompt: str,
    *,
    on_text: Callable[[str], None] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Generation:
    """Decode from a checkpoint's packed bytes. `on_text` gets the answer piece by piece, as it is made."""
    config, progress = GenerateConfig.of(options), progress or Progress()
    runtime, sampling, max_tokens = config.part(RuntimeConfig), config.part(SamplingParams), config.max_tokens
    where, root = resolve_device(config.device), Path(checkpoint).expanduser()
    # Under torchrun, a machine need hold no folder of a split but its own ranks'.
    model = open_rank(root, launched_rank()) if is_split_root(root) else open_checkpoint(locate(checkpoint))
    limits, tokenizer = Limits.of(model), load_tokenizer(model, config.trust_remote_code)
    ids = _encode(tokenizer, model.location.name, prompt, config.chat, config.system)
    ends = end_tokens(model, tokenizer)
    check_prompt(ids, len(ids) + 1, limits.max_position_embeddings, limits.vocab_size)

    streamer: Any = _Streamer(tokenizer, on_text or (lambda _: None))
    times = []

    def seen(_: int, answer: list[int]) -> bool:
        times.append(time.perf_counter())
        if answer[-1] not in ends:
            streamer.put(torch.tensor(answer[-1:]))
        return False

    with (
        join_torchrun(where) as launched,
        open_session(model, where, runtime, progress, as_reference=True, launched=launched) as session,
    ):
        progress.finish()
        began = time.perf_counter()
        (answer,) = session.generate([ids], max_tokens, end_tokens=ends, finished=seen, sampling=sampling)
    streamer.end()
    return Generation(
        text=tokenizer.decode([token for token in answer if token not in ends], **_DECODE_OPTIONS),
        token_ids=answer,
        prompt_tokens=len(ids),
        stopped_by="end_token" if answer[-1] in ends else "max_tokens" if len(answer) == max_tokens else "context",
        draft_acceptance=session.draft_acceptance,
        cached_tokens_per_rank=session.cached_tokens_per_rank,
        first_token_seconds=times[0] - began,
        tokens_per_second=(len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else None,
        device=str(where),
    )


def _encode(tokenizer: Any, name: str, prompt: str, chat: bool, system: str | None) -> list[int]:
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError as error:
        raise InputError("The prompt holds bytes that are no text in the terminal's encoding. Use UTF-8.") from error
    if not chat:
        return list(tokenizer(prompt, verbose=False)["input_ids"])
    messages = [{"role": "user", "content": prompt}]
    if system is not None:
        messages.insert(0, {"role": "system", "content": system})
    with chat_template_errors(tokenizer, name, "The prompt"):
        chat = tokenizer.apply_chat_template(messages, tokenizer_kwargs={"verbose": False}, add_generation_prompt=True)
        return list(chat["input_ids"])
