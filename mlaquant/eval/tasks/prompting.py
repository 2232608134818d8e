"""From problems to a model's prompts, and from its tokens back to replies."""

import re
from collections.abc import Sequence
from datetime import date

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.data.cells import require_whole_characters
from mlaquant.data.tokenizer import chat_template_errors, detokenize, end_tokens, load_tokenizer
from mlaquant.eval.tasks.problems import TEXT, Problem, first_line_end
from mlaquant.layerwise.config import build_config
from mlaquant.utils.errors import InputError

_THINK, _END_THINK = "<think>", "</think>"
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")


class Prompter:
    """Makes prompts and reads replies with the reference's tokenizer, which serves both models."""

    def __init__(self, reference: Checkpoint, trust_remote_code: bool) -> None:
        self._model, self._tokenizer = reference.location.name, load_tokenizer(reference, trust_remote_code)
        self._vocabulary = build_config(reference).vocab_size
        self.end_tokens = end_tokens(reference, self._tokenizer)

    def prompt(self, problem: Problem, where: str, thinking: bool = False) -> list[int]:
        """Thinking is off unless it is asked for, since it would use up a task's token limit."""
        chat = bool(self._tokenizer.chat_template)
        text = self._chat(problem, where, thinking) if chat else f"{problem.prompt}\n{problem.kind.cue}".strip()
        require_whole_characters(text, where)
        tokens: list[int] = self._tokenizer(text, add_special_tokens=not chat, verbose=False)["input_ids"]
        if not tokens or max(tokens) >= self._vocabulary:
            raise InputError(
                f"The tokenizer of {self._model} gives no tokens for {where}, or one past the model's 'vocab_size' "
                f"of {self._vocabulary}. Check that it belongs to this model."
            )
        return tokens

    def reply(self, problem: Problem, tokens: Sequence[int]) -> tuple[str, bool]:
        """What a model has said so far, without its thoughts, and whether that is its whole answer."""
        ended = bool(tokens) and tokens[-1] in self.end_tokens
        text = detokenize(self._tokenizer, tokens[:-1] if ended else tokens, special=False)
        text = text.rpartition(_END_THINK)[2].partition(_THINK)[0]
        runs_on = problem.kind is TEXT and not self._tokenizer.chat_template  # a base model never ends its turn
        end = first_line_end(text) if runs_on else problem.kind.end(text)
        return text[:end], ended or end is not None

    def token_text(self, token: int) -> str:
        return detokenize(self._tokenizer, [token])

    def _chat(self, problem: Problem, where: str, thinking: bool) -> str:
        with chat_template_errors(self._tokenizer, self._model, where):
            text: str = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": problem.prompt}],
                add_generation_prompt=True,
                tokenize=False,
                chat_template=_with_fixed_date(self._tokenizer.get_chat_template()),
                enable_thinking=thinking,
                thinking=thinking,
            )
        if text.rstrip().endswith(_THINK) and not thinking:
            text += f"{_END_THINK}\n\n"
        return text + problem.kind.cue if problem.kind.leads else text


def _with_fixed_date(template: str) -> str:
    """Replace today's date in a template. Granite's prints it, which would change the scores from day to day."""
    return _TODAY.sub(lambda call: repr(date(2025, 1, 1).strftime(call[2])), template)
