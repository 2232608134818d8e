"""What a launch command is made from."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from mlaquant.checkpoint.location import Location
from mlaquant.engines.deployment import Deployment
from mlaquant.models.parsers import Parser, fitting

TOKENIZER_FILES = _SETTINGS, _TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
_MOST_BYTES = 2**22


@dataclass(frozen=True)
class Launch:
    deployment: Deployment
    tool_parser: Parser
    reasoning_parser: Parser
    own_code: bool
    """Whether the tokenizer is Python code in the checkpoint."""
    model: str = '"$MODEL"'
    """The folder or Hub id, as a word of the shell."""
    nodes: int = 1
    """With several, the variable NODE holds this one's number, and HEAD the first one's address."""
    context: int | None = None
    """The most tokens in a sequence, if not the model's own limit."""
    flags: Sequence[str] = ()
    """Those that the engine's rules ask for."""

    @classmethod
    def of(cls, deployment: Deployment, location: Location) -> "Launch":
        """Read the tokenizer's two small files, if they are there."""
        settings, family = {}, deployment.architecture.family
        with suppress(ValueError, TypeError, RecursionError):
            settings = dict(json.loads(_read(location, _SETTINGS)))
        template = _read(location, _TEMPLATE) or "".join(_strings(settings.get("chat_template")))
        template += "".join(_strings(settings.get("bos_token")))
        parsers = fitting(family.parsers.tools, template), fitting(family.parsers.reasoning, template)
        return cls(deployment, *parsers, bool(settings.get("auto_map")))

    def line(self, *words: str) -> str:
        """A server's command, which ends in the rules' flags. Empty words are left out."""
        return " ".join(filter(None, [*words, *self.flags, "--trust-remote-code" * self.own_code]))


def flag(name: str, value: object) -> str:
    """Nothing, for a value that is empty or a size of 1."""
    return "" if value in ("", 1, None) else f"{name} {value}"


def _read(location: Location, name: str) -> str:
    size = min(location.size(name) or 0, _MOST_BYTES)
    data = location.first_bytes(name, size) if size else b""
    return data.decode(json.detect_encoding(data), "replace")


def _strings(value: object) -> list[str]:
    """A token may be an object, and a template a list of named ones."""
    if isinstance(value, dict | list):
        return [text for x in (value.values() if isinstance(value, dict) else value) for text in _strings(x)]
    return [value] if isinstance(value, str) else []
