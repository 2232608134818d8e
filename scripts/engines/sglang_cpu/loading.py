"""Stopping SGLang once its loader has read a model, to see what the parameters hold.

SAVE_MODEL or SAVE_DRAFT names the file for them.
"""

import os
from collections.abc import Iterator

import torch
from engines.parameters import poison
from sglang.srt.model_loader.loader import DefaultModelLoader


def _in_stored_order(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for prefix, module in model.named_modules():
        transposed = "WNA16" in type(getattr(module, "scheme", None)).__name__
        for name, x in module.named_parameters(prefix, recurse=False):
            yield name, x.data.transpose(1, 2) if transposed and x.dim() == 3 else x.data


def patch() -> None:
    usual, variables = DefaultModelLoader.load_weights_and_postprocess, iter(["SAVE_MODEL", "SAVE_DRAFT"])

    def load(model, weights, device, *more, **options):
        if not (file := os.environ.get(next(variables))):
            return usual(model, weights, device, *more, **options)
        poison(model)
        # The toys' vision towers are no whole ones.
        text = ((name, x) for name, x in weights if not any(x in name for x in ("vision", "visual", "mm_projector")))
        DefaultModelLoader.load_weights_only(model, text, device)
        torch.save(dict(_in_stored_order(model)), file)
        raise RuntimeError("Stopped after loading, as asked")

    DefaultModelLoader.load_weights_and_postprocess = staticmethod(load)
