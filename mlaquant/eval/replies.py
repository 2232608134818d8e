"""Held-out replies of the reference: what is measured on when no text is given."""

import base64
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
import torch

from mlaquant.checkpoint.manifest import SourceIdentity
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.streaming import StreamedLocation
from mlaquant.checkpoint.weights import module_of
from mlaquant.config.evaluation import EVAL_SAMPLES, REPLY_SEQ_LEN, EvalConfig
from mlaquant.data.overlap import distinct_tokens
from mlaquant.data.sequences import Sequences, sequence_length
from mlaquant.eval.reference_cache import CacheFolder
from mlaquant.eval.store.baseline import Baselines
from mlaquant.eval.teacher_forced.reference import embed
from mlaquant.layerwise.config import build_config
from mlaquant.layerwise.model import StreamedModel
from mlaquant.models import Role
from mlaquant.synthetic.sizes import row_bytes
from mlaquant.utils.devices import Memory
from mlaquant.utils.errors import InputError, ResourceError, explained
from mlaquant.utils.progress import Progress, log

MOST_SECONDS = 300
_RATES = {"cpu": (5e9, 1e11), "cuda": (5e11, 5e13)}
"""The bytes read and the FLOPs of a second. They are not measured, so that a busy machine makes the same choice."""
_SPARE_BYTES = 2**30
_LEAST_GAIN = 1.0
"""In nats a token. Random weights gain nothing by seeing the context, and a model of 16M parameters gains 7."""
_FEWEST_KINDS = 32


class NoReplies(Exception):
    """Why the reference's replies cannot be measured on. It is recorded, and so holds no path."""


def require_room(nbytes: int, memory: Memory) -> None:
    """By the size of the device, and not by what happens to be free."""
    device, on_cpu = memory.device, memory.device.type == "cpu"
    whole = (
        psutil.virtual_memory().total // 2 if on_cpu else 0.9 * torch.cuda.get_device_properties(device).total_memory
    )
    if (needed := nbytes + _SPARE_BYTES) > (room := min(whole, memory.limit or whole)):
        raise NoReplies(f"the reference needs {needed / 2**30:.1f} GiB to write replies, and has {room / 2**30:.1f}")


@dataclass(frozen=True)
class ReplyWriter:
    config: EvalConfig
    reference: Checkpoint
    memory: Memory
    cache_folder: CacheFolder
    progress: Progress

    @property
    def _shape(self) -> tuple[int, int]:
        context = build_config(self.reference).max_position_embeddings
        return self.config.samples or EVAL_SAMPLES, sequence_length(context, self.config.seq_len, REPLY_SEQ_LEN)

    def write(self, built_in: Sequences) -> Sequences:
        """Sample the replies, or read them from the cache. Raises NoReplies."""
        shape = self._shape
        self._require_quick(*shape)
        self._require_language_model(built_in)
        try:
            tokens = self._cached(["replies", *shape, self.config.seed], self._sample)
        except (InputError, ResourceError) as error:
            log.warning("%s", error)
            raise NoReplies("the runtime failed to run the reference") from error
        return _require_varied(unpack(tokens, shape))

    def from_baselines(self, baselines: Baselines) -> Sequences:
        """The replies that a baseline was measured on. Another machine's rounding would draw other tokens.

        The reference needs no test here: a ruined one fails against the baseline's perplexity on the built-in text.
        """
        wanted = (SourceIdentity.of(self.reference).fingerprint, self.config.seed, self._shape)
        for _, result in reversed(baselines.results):
            if (was := result.replies) and (was.reference, was.seed, (result.samples, result.seq_len)) == wanted:
                replies = unpack(was.tokens, self._shape)
                if (
                    replies.digest != result.text_digest
                    or replies.ids.max() >= self.reference.text_config["vocab_size"]
                ):
                    raise InputError("The replies in the baseline are damaged. Measure the baseline again.")
                return _require_varied(replies)
        raise NoReplies("the baseline holds no replies of this reference, seed and size")

    def _require_quick(self, count: int, length: int) -> None:
        reference, architecture, device = self.reference, self.reference.architecture, self.memory.device.type
        if isinstance(reference.location, StreamedLocation):
            raise NoReplies("a streamed source is never whole, so it cannot write replies")
        require_room(reference.nbytes + count * row_bytes(architecture, length, device), self.memory)
        chosen = architecture.experts_per_token / max(1, architecture.experts)
        active = sum(
            weight.numel * (chosen if architecture.role(module_of(name)) is Role.EXPERT else 1)
            for name, weight in reference.weights.items()
        )
        reading, computing = _RATES[device]
        if (seconds := length * (reference.nbytes / reading + 2 * count * active / computing)) > MOST_SECONDS:
            raise NoReplies(
                f"the reference would take about {seconds / 60:.0f} minutes to write replies on this device"
            )

    def _require_language_model(self, built_in: Sequences) -> None:
        if not self._cached(["context gain", built_in.digest], lambda: self._context_gain(built_in)) >= _LEAST_GAIN:
            raise NoReplies("the reference cannot predict ordinary text, so its replies would say nothing")

    @torch.no_grad()
    def _context_gain(self, text: Sequences) -> float:
        """How much likelier the reference finds a text's tokens in their own places than in others."""
        model, ids = StreamedModel(self.reference, self.memory.device, as_reference=True), text.ids
        with explained("running the reference"):
            states, gains = embed(model, [ids.to(model.device)]), []
            for layer in range(self.reference.architecture.layers):
                states, _ = model.run_layer(layer, *states)
            with model.head() as head:
                for hidden, tokens in zip(states[0].split(1), ids[:, 1:, None].to(model.device), strict=True):
                    logits = head(hidden)[0, :-1]
                    gains.append((logits.gather(1, tokens) - logits.gather(1, tokens.roll(len(tokens) // 2))).mean())
        return float(torch.stack(gains).mean())

    def _sample(self) -> str:
        from mlaquant.synthetic.decoding import write_held_out  # it brings in the runtime's kernels

        config, device = self.config, self.memory.device
        text = write_held_out(
            self.reference, device, *self._shape, config.seed, config.trust_remote_code, self.progress
        )
        return pack(Sequences(text.ids, smoke_test=False, sampled=text.sampled))

    def _cached(self, key: list[object], compute: Callable[[], object]) -> Any:
        with self.cache_folder.open([self.reference], self.memory.device, key) as cache:
            if cache.is_hit:
                return json.loads(cache.read())
            cache.write(json.dumps(value := compute()).encode())
            return value


def pack(replies: Sequences) -> str:
    """The tokens as ASCII: twice each id, plus one if it was sampled, as compressed 32-bit numbers."""
    assert replies.sampled is not None
    return base64.b64encode(zlib.compress((2 * replies.ids + replies.sampled).numpy().astype("<u4").tobytes())).decode()


def unpack(tokens: str, shape: tuple[int, int]) -> Sequences:
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(tokens), 4 * shape[0] * shape[1])
        numbers = torch.from_numpy(np.frombuffer(data, "<u4").reshape(shape).astype(np.int64))
    except (ValueError, zlib.error) as error:
        raise InputError(f"The replies in the baseline are damaged ({error}). Measure the baseline again.") from error
    return Sequences(numbers // 2, smoke_test=False, sampled=numbers % 2 == 1)


def _require_varied(replies: Sequences) -> Sequences:
    """Any checkpoint follows a loop, so a loss measured on one would be far too low."""
    ids = replies.counted
    if 2 * distinct_tokens(ids) < ids.numel() or len(ids.unique()) < min(_FEWEST_KINDS, ids.numel() // 8):
        raise NoReplies("the reference's replies repeat themselves")
    return replies
