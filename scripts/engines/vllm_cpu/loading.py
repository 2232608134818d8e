"""Ending a server once its loader has read the model or the draft, for what it cannot run on a CPU."""

import os
from unittest.mock import MagicMock

import torch
from engines.absent import StandIns
from engines.parameters import poison
from vllm.model_executor.layers.attention import attention, mla_attention
from vllm.model_executor.model_loader import base_loader


def save_and_exit(file: str, draft: bool) -> None:
    """The draft is the second model that is loaded."""
    create, finish, models = base_loader.BaseModelLoader.create_model, base_loader.process_weights_after_loading, []

    def create_model(*args, **kwargs):
        models.append(model := create(*args, **kwargs))
        if len(models) > draft:
            poison(model)
        return model

    def process_weights_after_loading(model, *args):
        if len(models) <= draft:
            return finish(model, *args)
        torch.save({name: x.data for name, x in model.named_parameters()}, file)
        os._exit(0)

    base_loader.BaseModelLoader.create_model = create_model
    base_loader.process_weights_after_loading = process_weights_after_loading
    if not draft:
        backend = MagicMock(__name__="Backend")
        backend.get_impl_cls()().dcp_world_size = 1
        attention.get_attn_backend = mla_attention.get_attn_backend = lambda *_, **__: backend
        StandIns("vllm", "torchvision")
