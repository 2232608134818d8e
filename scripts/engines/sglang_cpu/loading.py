"""Stopping SGLang once its loader has read a model, to see what the parameters hold.

SAVE_MODEL or SAVE_DRAFT names the file for them.
"""

import multiprocessing.connection
import os
from collections.abc import Callable, Iterator
from functools import partialmethod

import torch
from engines.parameters import poison
from sglang.srt.managers.tokenizer_manager import TokenizerManager
from sglang.srt.model_loader.loader import DefaultModelLoader


def _in_stored_order(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in model.named_modules():
        transposed = "WNA16" in type(getattr(module, "scheme", None)).__name__
        for name, x in module.named_parameters(prefix, recurse=False):
            yield name, x.data.transpose(1, 2) if transposed and x.dim() == 3 else x.data


def _weights_only(model: torch.nn.Module, weights: Iterator, device: torch.device) -> dict[str, torch.Tensor]:
    DefaultModelLoader.load_weights_only(model, weights, device)
    return dict(_in_stored_order(model))


def _start_tokenizer(manager: TokenizerManager, start: Callable, *arguments, **options) -> None:
    """It would stop the server while that loads, since the toys have no image processor."""
    if "SAVE_MODEL" not in os.environ:
        try:
            return start(manager, *arguments, **options)
        except OSError:
            if "SAVE_DRAFT" not in os.environ:
                raise
    multiprocessing.connection.wait([child.sentinel for child in multiprocessing.active_children()])
    raise RuntimeError("The loader has ended")


def patch(read: Callable[..., dict[str, torch.Tensor]] = _weights_only) -> None:
    """`read` loads a model without repacking it, and returns all that it then holds."""
    usual, variables = DefaultModelLoader.load_weights_and_postprocess, iter(["SAVE_MODEL", "SAVE_DRAFT"])

    def load(model, weights, device, *more, **options):
        if not (file := os.environ.get(next(variables))):
            return usual(model, weights, device, *more, **options)
        poison(model)
        # The toys' vision towers are no whole ones.
        text = ((name, x) for name, x in weights if not any(x in name for x in ("vision", "visual", "mm_projector")))
        torch.save(read(model, text, device), file)
        raise RuntimeError("Stopped after loading, as asked")

    DefaultModelLoader.load_weights_and_postprocess = staticmethod(load)
    TokenizerManager.__init__ = partialmethod(_start_tokenizer, TokenizerManager.__init__)
