"""From data sources to sequences of tokens."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import torch
import xxhash
from torch import Tensor

from mlaquant.checkpoint.manifest import DataSource
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.config.data import Data, Records, parse_data
from mlaquant.config.evaluation import EVAL_SAMPLES, SEQ_LEN
from mlaquant.data.columns import Warn
from mlaquant.data.encoder import Encoder
from mlaquant.data.hub import HubData
from mlaquant.data.sources import Source, find_source, is_plain, tokens_of
from mlaquant.layerwise.config import build_config
from mlaquant.utils.errors import InputError
from mlaquant.utils.progress import log

SMOKE_TEXT = Path(__file__).with_name("smoke.txt")
SMOKE_SEQ_LEN = 256
UNWRITTEN = -1
"""The id in a place that the model is to fill with its own text."""


@dataclass(frozen=True)
class Sequences:
    ids: Tensor
    """int64 [samples, seq_len]"""
    smoke_test: bool
    warnings: tuple[str, ...] = ()
    """What the data holds and the sequences leave out. They name local files."""
    sources: tuple[DataSource, ...] = ()
    sampled: Tensor | None = None
    """Of a model's replies: which tokens it drew. The others are prompts, and count towards no figure."""

    @property
    def counted(self) -> Tensor:
        """The tokens without any prompts."""
        return self.ids if self.sampled is None else self.ids[self.sampled][None]

    @property
    def scored(self) -> Tensor:
        """bool [samples, seq_len]: the positions whose prediction counts, since no prompt goes on after them."""
        sampled = torch.ones_like(self.ids, dtype=torch.bool) if self.sampled is None else self.sampled
        return torch.cat([sampled[:, 1:], sampled[:, -1:]], 1)

    @property
    def origins(self) -> list[int]:
        """For each sequence, which of `sources` it was cut from. They take turns while they last."""
        turns = ((turn, index) for index, source in enumerate(self.sources) for turn in range(source.sequences))
        return [index for _, index in sorted(turns)]

    @property
    def may_be_quoted(self) -> bool:
        """What a program gave in memory is written to no report."""
        return all(source.kind != "memory" for source in self.sources)

    @property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(self.ids.numpy().tobytes())


@dataclass
class _TokenStream:
    """One source's tokens so far, and how many sequences were cut from them."""

    name: str
    pieces: Iterator[list[int]]
    tokens: list[int] = field(default_factory=list)
    sequences: int = 0

    def fill(self, count: int) -> bool:
        """Read on until there are `count` tokens, and say whether the source has so many."""
        while len(self.tokens) < count and (piece := next(self.pieces, None)) is not None:
            self.tokens += piece
        return len(self.tokens) >= count


def load_sequences(
    checkpoint: Checkpoint,
    text: Data | None,
    samples: int | None,
    seq_len: int | None,
    trust_remote_code: bool,
    *,
    column: str | None = None,
    seed: int = 0,
    default_samples: int = EVAL_SAMPLES,
    pad: bool = False,
) -> Sequences:
    """Tokenize the sources, and cut a full sequence from each in turn. No text means the built-in one.

    With `pad`, a source's last tokens make one more sequence, which ends in `UNWRITTEN`.
    """
    sources: list[Source] = [SMOKE_TEXT] if text is None else _find_sources(text, column)
    config = build_config(checkpoint)
    length = sequence_length(config.max_position_embeddings, seq_len, SMOKE_SEQ_LEN if text is None else SEQ_LEN)

    warnings: list[str] = []

    def warn(warning: str) -> None:
        if warning not in warnings:
            warnings.append(warning)
            log.warning("%s", warning)

    encoder, wanted, streams = Encoder(checkpoint, trust_remote_code, warn), samples or default_samples, []
    with ExitStack() as stack:
        for source in sources:
            pieces = stack.enter_context(closing(tokens_of(source, encoder, wanted * length, column, seed)))
            name = "The built-in text" if text is None else str(source)
            streams.append(_TokenStream(name, _padded(pieces, length) if pad else pieces))
            streams[-1].fill(length)
        if seq_len is None and samples is None:
            length = max(2, min(length, max(len(stream.tokens) for stream in streams)))
        sequences = _round_robin(streams, wanted, length)
    _check_supply(streams, samples or 1, length, warn)

    ids = torch.tensor(sequences)
    if (highest := int(ids.max())) >= config.vocab_size:
        raise InputError(
            f"The tokenizer of {checkpoint.location.name} gives the id {highest}, past the model's "
            f"'vocab_size' of {config.vocab_size}. It belongs to another model."
        )
    described = (_described(source, stream.sequences) for source, stream in zip(sources, streams, strict=True))
    return Sequences(ids, text is None, tuple(warnings), tuple(described))


def sequence_length(context: int, seq_len: int | None, default: int = SEQ_LEN) -> int:
    if seq_len and seq_len > context:
        raise InputError(f"--seq-len {seq_len} is past the model's 'max_position_embeddings', {context}.")
    return seq_len or min(default, context)


def _padded(pieces: Iterator[list[int]], length: int) -> Iterator[list[int]]:
    count = 0
    for piece in pieces:
        count += len(piece)
        yield piece
    yield [UNWRITTEN] * (-count % length)


def _described(source: Source, sequences: int) -> DataSource:
    if isinstance(source, Records):
        return DataSource("memory", "", sequences)
    return DataSource("hub" if isinstance(source, HubData) else "file", source.name, sequences)


def _identity(source: Source) -> object:
    if isinstance(source, Records):
        return id(source.rows)
    return source.resolve() if isinstance(source, Path) else (source.repo, source.subset, source.split)


def _find_sources(text: Data, column: str | None) -> list[Source]:
    sources = list(map(find_source, parse_data("text", text)))
    if not sources:
        raise InputError("The list of data sources is empty. Give a file or a Hub data set.")
    identities = list(map(_identity, sources))
    for source, identity in zip(sources, identities, strict=True):
        if identities.count(identity) > 1:
            raise InputError(f"{source} is given twice, which would only repeat its sequences. Give it once.")
    if column is not None and all(map(is_plain, sources)):
        raise InputError(
            f"{sources[0]} is read as plain text, which has no --column. Leave that out, "
            "or give the file the suffix of its format, such as .jsonl or .csv."
        )
    return sources


def _round_robin(streams: list[_TokenStream], count: int, length: int) -> list[list[int]]:
    sequences: list[list[int]] = []
    queue = list(streams)
    while queue and len(sequences) < count:
        stream = queue.pop(0)
        start = stream.sequences * length
        if stream.fill(start + length):
            sequences.append(stream.tokens[start : start + length])
            stream.sequences += 1
            queue.append(stream)
    return sequences


def _check_supply(streams: list[_TokenStream], needed: int, length: int, warn: Warn) -> None:
    if sum(stream.sequences for stream in streams) < needed:
        held = "; ".join(
            f"{x.name} has {len(x.tokens)} tokens, or {x.sequences} sequences of {length}" for x in streams
        )
        raise InputError(f"{held}, but {needed} are needed. Give a longer text, or lower --samples or --seq-len.")
    for stream in streams:
        if len(stream.tokens) < length:
            warn(f"{stream.name} is not used: its {len(stream.tokens)} tokens fill no window of {length}")
        elif not stream.sequences:
            warn(f"{stream.name} is not used: --samples is less than the number of sources")
