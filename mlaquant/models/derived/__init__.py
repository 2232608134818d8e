"""Families that are derived from transformers' own model. Only `family.py` may be imported without transformers."""
