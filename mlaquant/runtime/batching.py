"""Continuous batching of prompts, with speculative decoding from any proposer."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import compress, islice

from torch import Tensor

from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.drafts import Proposer, Text
from mlaquant.runtime.model_runner import ModelRunner
from mlaquant.runtime.sampling import SampledTokens, SamplingParams
from mlaquant.utils.errors import InputError

GREEDY = SamplingParams()


class Session:
    """Schedules prompts on a model runner, `batch_size` at a time."""

    def __init__(
        self, runner: ModelRunner, batch_size: int = 32, proposer: Proposer | None = None, draft_tokens: int = 1
    ):
        self.runner, self._batch_size, self._proposer, self._draft_tokens = runner, batch_size, proposer, draft_tokens
        self.context = runner.limits.max_position_embeddings
        self.proposed = self.accepted = 0
        self.cached_tokens_per_rank: list[int] = []
        """For the text that ended last."""

    @property
    def draft_acceptance(self) -> float | None:
        return self.accepted / self.proposed if self.proposed else None

    def close(self) -> None:
        """Free the models. The counts stay."""
        del self.runner, self._proposer

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        *,
        end_tokens: Collection[int] = (),
        finished: Callable[[int, list[int]], bool] | None = None,
        sampling: SamplingParams = GREEDY,
    ) -> list[list[int]]:
        """Answer each prompt, up to an end token, `max_tokens`, the model's context, or until `finished` says so.

        `finished` gets a prompt's index and its answer after each token. A waiting prompt takes an ended one's place.
        """
        limits = [min(len(prompt) + max_tokens, self.context) for prompt in prompts]
        free, answers = self._reserve(prompts, limits, self._proposer), [list[int]() for _ in prompts]
        waiting, active = deque(enumerate(prompts if max_tokens > 0 else ())), list[Text]()

        def extend(text: Text, token: int) -> bool:
            """Append a token, and return whether the text goes on."""
            text.tokens.append(token)
            stopped = finished is not None and finished(text.index, text.answer)
            if not stopped and token not in end_tokens and len(text.tokens) < limits[text.index]:
                return True
            answers[text.index] = text.answer
            self.cached_tokens_per_rank = self.runner.release(text.row, len(text.tokens) - 1)
            if self._proposer:
                self._proposer.release(text.row)
            free.append(text.row)
            return False

        while waiting or active:
            if waiting and free:
                new = [waiting.popleft() for _ in range(min(len(waiting), len(free)))]
                texts = [Text(index, free.pop(), list(prompt), len(prompt)) for index, prompt in new]
                active += [
                    text
                    for text, token in zip(texts, self._prefill(texts, sampling), strict=True)
                    if extend(text, token)
                ]
            elif self.runner.async_scheduling and not self._proposer:
                active = self._decode_async(active, limits, sampling, extend)
            else:
                active = self._decode_step(active, limits, sampling, extend)
        return answers

    def follow(
        self, prompts: Sequence[Sequence[int]], continuations: Sequence[Sequence[int]]
    ) -> Iterator[tuple[int, int, Tensor]]:
        """Decode with teacher forcing. It yields a prompt's index, a step, and the logits for that step's token."""
        limits = [len(prompt) + len(rest) for prompt, rest in zip(prompts, continuations, strict=True)]
        rows, indices = len(self._reserve(prompts, limits, None)), (i for i, rest in enumerate(continuations) if rest)
        while batch := dict(enumerate(islice(indices, rows))):
            _, logits = self.runner.prefill(
                [SequenceChunk(row, 0, list(prompts[index])) for row, index in batch.items()]
            )
            step = 0
            while batch:
                for (row, index), own in zip(list(batch.items()), logits, strict=True):
                    yield index, step, own
                    if step + 1 == len(continuations[index]):
                        self.cached_tokens_per_rank = self.runner.release(row, limits[batch.pop(row)] - 1)
                if chunks := [
                    SequenceChunk(row, len(prompts[i]) + step, [continuations[i][step]]) for row, i in batch.items()
                ]:
                    logits = self.runner.step(chunks).logits.clone()
                step += 1

    def _reserve(self, prompts: Sequence[Sequence[int]], limits: Sequence[int], proposer: Proposer | None) -> list[int]:
        """Check the prompts, make room in the KV cache, and return its free rows."""
        for prompt, limit in zip(prompts, limits, strict=True):
            check_prompt(prompt, max(limit, len(prompt) + 1), self.context, self.runner.limits.vocab_size)
        rows, length = max(1, min(self._batch_size, len(prompts))), max(limits, default=1)
        self.runner.reserve(rows, length, self._draft_tokens if proposer else 0)
        if proposer:
            proposer.reserve(rows, length + self._draft_tokens)
        return list(range(rows))[::-1]

    def _prefill(self, texts: Sequence[Text], sampling: SamplingParams) -> list[int]:
        keep = bool(self._proposer and self._proposer.reads_states)
        states, logits = self.runner.prefill([SequenceChunk(text.row, 0, text.tokens) for text in texts], keep=keep)
        if keep:
            for text, own in zip(texts, states, strict=True):
                text.states = [own]
        return sampling.sample(logits, [(text.index, len(text.tokens)) for text in texts])

    def _decode_async(
        self,
        texts: Sequence[Text],
        limits: Sequence[int],
        sampling: SamplingParams,
        extend: Callable[[Text, int], bool],
    ) -> list[Text]:
        """Decode until a text ends, launching each step while the one before runs. Return the texts that go on."""

        def launch(last: SampledTokens | None) -> SampledTokens:
            lengths = [len(x.tokens) + (last is not None) for x in texts]
            chunks = [SequenceChunk(x.row, length - 1, x.tokens[-1:]) for x, length in zip(texts, lengths, strict=True)]
            logits = self.runner.step(chunks, ids=last.tokens if last else None).logits
            return sampling.sample_async(logits, [(x.index, length) for x, length in zip(texts, lengths, strict=True)])

        goes_on = [True] * len(texts)
        running: SampledTokens | None = launch(None)
        while running:
            room = all(goes_on) and all(len(x.tokens) + 1 < limits[x.index] for x in texts)
            done, running = running, launch(running) if room else None
            goes_on = [on and extend(x, token) for on, x, token in zip(goes_on, texts, done.read(), strict=True)]
        return list(compress(texts, goes_on))

    def _decode_step(
        self,
        texts: Sequence[Text],
        limits: Sequence[int],
        sampling: SamplingParams,
        extend: Callable[[Text, int], bool],
    ) -> list[Text]:
        """Run one step, and accept the draft tokens that the model samples too. Return the texts that go on."""
        proposer, unfinished = self._proposer, []
        drafts = proposer.propose(texts, self._draft_tokens) if proposer else [[] for _ in texts]
        chunks = [
            SequenceChunk(x.row, len(x.tokens) - 1, [x.tokens[-1], *draft[: limits[x.index] - len(x.tokens) - 1]])
            for x, draft in zip(texts, drafts, strict=True)
        ]
        states, logits = self.runner.step(chunks)
        keys = [(x.index, len(x.tokens) + i) for x, y in zip(texts, chunks, strict=True) for i in range(len(y.tokens))]
        chosen, start = sampling.sample(logits, keys), 0
        for text, (_, _, (_, *draft)) in zip(texts, chunks, strict=True):
            accepted = next((i for i, token in enumerate(draft) if token != chosen[start + i]), len(draft))
            self.proposed, self.accepted = self.proposed + len(draft), self.accepted + accepted
            if proposer and proposer.reads_states:
                text.states = [states[start : start + accepted + 1].clone()]
            if all(extend(text, token) for token in chosen[start : start + accepted + 1]):
                unfinished.append(text)
            start += len(draft) + 1
        return unfinished


def check_prompt(prompt: Sequence[int], length: int, context: int, vocab_size: int) -> None:
    """Refuse a prompt that the model cannot take. `length` counts it and the answer that must fit after it."""
    if not prompt:
        raise InputError("The prompt has no tokens. Give some text.")
    if length > context:
        raise InputError(
            f"A prompt of {len(prompt):,} tokens leaves no room for an answer in the model's context of {context:,} "
            "('max_position_embeddings'). Shorten it."
        )
    if not 0 <= min(prompt) <= max(prompt) < vocab_size:
        raise InputError(
            f"The prompt has the token id {max(prompt)}, past the model's 'vocab_size' of {vocab_size}. "
            "The tokenizer belongs to another model."
        )
