"""Drafts for speculative decoding. `registry` opens what `--draft` names."""

from mlaquant.runtime.drafts.proposer import Proposer, Text

__all__ = ["Proposer", "Text"]
