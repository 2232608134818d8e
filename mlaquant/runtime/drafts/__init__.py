"""Drafts for speculative decoding."""

from mlaquant.runtime.drafts.proposer import DraftModelProposer, Proposer, Text

__all__ = ["DraftModelProposer", "Proposer", "Text"]
