"""transformers' language model on the meta device: its decoder, and the way from its last states to logits."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.layerwise.attention import ATTENTION, WITH_SINKS
from mlaquant.layerwise.config import config_errors
from mlaquant.layerwise.loader import Loader
from mlaquant.layerwise.patches import Call, patch_layer, replacing_forward
from mlaquant.models import EMBEDDING, HEAD, Family
from mlaquant.models.derived.family import Derived
from mlaquant.models.derived.meta_model import MetaModel
from mlaquant.utils.errors import InputError


class _LastStates:
    """What a decoder returns, with nothing but its last states."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class TextModel:
    """Towers, and the model that joins them to the decoder, are never run."""

    def __init__(self, model: MetaModel, family: Family) -> None:
        model.whole.eval().requires_grad_(False)
        self.decoder, self._owner = model.decoder, model.whole.get_submodule(model.owner_name)
        self.layers, self.embedding = list(self.decoder.layers), self.decoder.get_input_embeddings()
        inner = model.decoder_name.removeprefix(model.owner_name).lstrip(".")
        self._body = self._owner.get_submodule(inner.partition(".")[0])
        self.decoder.layers = nn.ModuleList()
        if self._owner.lm_head.bias is not None:
            raise InputError(f"{family.title} cannot be run here: its head has a bias.")
        for layer in self.layers:
            patch_layer(layer, family, self.decoder.config)

    @classmethod
    def of(cls, checkpoint: Checkpoint, config: Any, dtype: torch.dtype) -> "TextModel":
        family = checkpoint.architecture.family
        if isinstance(family, Derived):
            return cls.derived(family, dtype)
        with torch.device("meta"), config_errors(checkpoint):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=_attention(family))
        return cls(MetaModel(model), family)

    @classmethod
    def derived(cls, family: Derived, dtype: torch.dtype) -> "TextModel":
        model = MetaModel.of(family.config, dtype)
        # Only attention itself is told of our function, since other parts branch on the names that they know.
        for module in (x for x in model.decoder.modules() if hasattr(x, "config")):
            if hasattr(module, "is_causal"):
                module.config = copy(module.config)
                module.config._attn_implementation = _attention(family)
            else:
                module.config._attn_implementation = "eager" if family.sinks else "sdpa"
        return cls(model, family)

    def fill(self, loader: Loader, module: nn.Module, prefix: str) -> None:
        """Load a module's weights, after computing the buffers that no checkpoint holds, such as RoPE's."""
        self._compute_buffers(module, prefix, loader.device)
        loader.fill(module, prefix)

    def fill_ends(self, loader: Loader) -> None:
        """Load all that lies outside the layers, but for the matrices of the embedding and the head."""
        self._compute_buffers(self.decoder, "model.", loader.device)
        loader.require_all(self.embedding, f"{EMBEDDING}.")
        loader.require(f"{HEAD}.weight", self._owner.lm_head.weight.shape)
        self.embedding.weight = None
        loader.require_all(self.decoder, "model.")
        loader.fill(self.decoder, "model.")
        self._set_rows(torch.empty(0, device=loader.device))

    @contextmanager
    def embedding_rows(self, table: Tensor, ids: Tensor) -> Iterator[None]:
        """Give the embedding its rows for these sorted ids alone."""
        self._set_rows(table)
        with self.embedding.register_forward_pre_hook(lambda _, args: torch.searchsorted(ids, args[0].contiguous())):
            try:
                yield
            finally:
                self._set_rows(table.new_empty(0))

    def hold_embedding(self, table: Tensor) -> None:
        """Give the embedding all its rows, in their stored type. It takes a float32 copy of those of each call."""
        own = self.embedding.forward

        def forward(ids: Tensor) -> Any:
            self._set_rows(table[ids.flatten()].float())
            return own(torch.arange(ids.numel(), device=ids.device).view_as(ids))

        self.embedding.forward = forward

    def run(self, layers: Sequence[Callable[..., Any]], **inputs: Any) -> Any:
        """Run the decoder with these functions in the place of its layers. They keep their layers' attributes."""
        self.decoder.layers = nn.ModuleList(map(Call, layers, self.layers))
        return self.decoder(**{"use_cache": False} | inputs)

    def logits(self, states: Tensor, head: Callable[[Tensor], Tensor]) -> Tensor:
        """From the last norm's output, with whatever the model does around the product with its head."""
        with ExitStack() as stack:
            stack.enter_context(replacing_forward(self._body, lambda *_, **__: _LastStates(states)))
            stack.enter_context(replacing_forward(self._owner.lm_head, head))
            logits: Tensor = self._owner(inputs_embeds=states, use_cache=False).logits
        return logits

    def _set_rows(self, rows: Tensor) -> None:
        self.embedding.weight, self.embedding.padding_idx = nn.Parameter(rows, requires_grad=False), None

    def _compute_buffers(self, tree: nn.Module, prefix: str, device: torch.device) -> None:
        """As `from_pretrained` does. The parameters are still on the meta device, so that sets none of them."""
        for place, module in tree.named_modules():
            buffers = {x: y for x, y in module.named_buffers(recurse=False) if x in module._non_persistent_buffers_set}
            for name, like in buffers.items():
                buffers[name] = torch.full(like.shape, torch.nan if like.is_floating_point() else 0, dtype=like.dtype)
            module._buffers.update(buffers)
            if buffers:
                self.decoder._init_weights(module)
            for name in buffers:
                module._buffers[name] = computed = module.get_buffer(name).to(device)
                if computed.isnan().any():
                    raise InputError(f"{prefix}{place}.{name} is in no checkpoint, and transformers does not set it.")


def _attention(family: Family) -> str:
    return WITH_SINKS if family.sinks else ATTENTION
