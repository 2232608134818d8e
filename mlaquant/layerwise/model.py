"""A checkpoint run through transformers' layers, with one layer in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.layerwise.attention import watching_cache
from mlaquant.layerwise.config import build_config, require_routable
from mlaquant.layerwise.driver import Driver, Reached, reached
from mlaquant.layerwise.experts import ExpertsFunction, StreamedExperts
from mlaquant.layerwise.loader import Loader
from mlaquant.layerwise.patches import (
    BATCH_TOKENS,
    STATE_TOKENS,
    fuse_rms_norm,
    is_linear_attention,
    project,
    run_in_batches,
)
from mlaquant.layerwise.text_model import TextModel
from mlaquant.layerwise.traced_driver import TracedDriver
from mlaquant.models import EMBEDDING, HEAD, layer_prefix
from mlaquant.utils.devices import release_host_memory, working_dtype


class HeldLayer:
    """A decoder layer whose weights, other than its routed experts', are in memory."""

    def __init__(self, model: "StreamedModel", index: int, layer: nn.Module, run: Callable[[Tensor], Tensor]) -> None:
        self.index, self.architecture = index, model.checkpoint.architecture
        self.device, self.dtype, self.stack = model.device, model.dtype, model.loader.stack
        self.modules = dict(layer.named_modules(prefix=layer_prefix(index).rstrip(".")))
        self.attentions = {name: self.modules[name] for name in self.architecture.attentions(index)}
        self.experts = next((x for x in self.modules.values() if isinstance(x, StreamedExperts)), None)
        key = self.architecture.family.residual_key
        self.residual_multiplier: float = getattr(model.config, key) if key else 1.0
        self.row_layout, self._run = model.row_layout, run

    def __call__(self, hidden: Tensor, experts: ExpertsFunction | None = None) -> Tensor:
        """Run rows [sequences, length, width], with a function in the place of the routed experts if one is given."""
        with ExitStack() as stack:
            if self.experts:
                self.experts.override = experts
                stack.callback(setattr, self.experts, "override", None)
            return self._run(hidden)

    def in_batches(self, hidden: Tensor) -> Tensor:
        """Run a few sequences at a time, and yet read each expert once: first up to the router, then whole."""
        least = STATE_TOKENS if self.index in self.architecture.recurrent_layers else 1
        batches, routed = hidden.split(max(1, BATCH_TOKENS // max(least, hidden.shape[1]))), []
        if not self.experts or len(batches) == 1:
            return torch.cat([self(batch) for batch in batches])
        for batch in batches:
            try:
                self(batch, reached)
            except Reached as stop:
                routed.append(stop.args[0])
        outputs = self.experts(*map(torch.cat, zip(*routed, strict=True))).split([len(x[0]) for x in routed])
        return torch.cat([self(batch, lambda *_, x=x: x) for batch, x in zip(batches, outputs, strict=True)])


class StreamedModel:
    """transformers' model for a checkpoint, whose weights are read from disk a layer at a time.

    To validate, it computes in float32 and quantizes activations as the checkpoint declares.
    To calibrate, it computes in BF16 on a GPU, refuses damaged weights, and leaves batching to the caller.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: torch.device,
        calibrating: bool = False,
        mtp_layers: int = 0,
        length: int | None = None,
        as_reference: bool = False,
    ) -> None:
        """With `length`, all rows have the width for sequences that long; without, that for their own."""
        self.checkpoint, self.device, self._derived = checkpoint, device, checkpoint.architecture.family.derived
        self.dtype = working_dtype(device) if calibrating else torch.float32
        self.config = build_config(checkpoint, mtp_layers)
        require_routable(self.config, checkpoint)
        self.loader = Loader(checkpoint, device, self.dtype, checked=calibrating)
        self.activation_quantizer = ActivationQuantizer(checkpoint, as_reference, enabled=not calibrating)
        self._model = TextModel.of(checkpoint, self.config, self.dtype)
        self._driver = (TracedDriver if self._derived else Driver)(self._model, checkpoint.architecture, length)
        self.row_layout = self._driver.row_layout
        for index, layer in enumerate(self._model.layers):
            self._adapt(layer, layer_prefix(index), batched=not calibrating and not self._derived)
            self.loader.require_all(layer, layer_prefix(index))
        self._model.fill_ends(self.loader)

    @contextmanager
    def embedding(self, ids: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Hold the embeddings of the tokens in `ids`. It gives the function from such ids to layer 0's input."""
        used = ids.unique()
        with self._model.embedding_rows(self.loader.stored(f"{EMBEDDING}.weight")[used].to(self.dtype), used):
            yield self._driver.first_rows

    @contextmanager
    def head(self, convert: bool = False) -> Iterator[Callable[[Tensor], Tensor]]:
        """Hold the output head, in its stored type or converted. It gives the function from last states to logits."""
        weights = [(self.loader.read if convert else self.loader.stored)(f"{HEAD}.weight")]

        def product(hidden: Tensor) -> Tensor:
            return (linear if convert else project)(self.activation_quantizer(HEAD, hidden), *weights)

        try:
            yield lambda rows: self._model.logits(self.final_norm(rows), product)
        finally:
            weights.clear()

    @contextmanager
    def hold(self, index: int) -> Iterator[HeldLayer]:
        layer = self._model.layers[index]
        self._model.fill(self.loader, layer, layer_prefix(index))
        held = HeldLayer(self, index, layer, self._driver.layer(index))
        try:
            yield held
        finally:
            if held.experts:
                held.experts.prefetch()
            layer.to("meta")
            release_host_memory()

    def run_layer(self, index: int, *inputs: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """A layer's output for each batch of sequences, and the experts [tokens, top k] chosen for the last."""
        with self.hold(index) as layer, watching_cache(layer.attentions, self.activation_quantizer):
            outputs, routes = [(layer.in_batches if self._derived else layer)(hidden) for hidden in inputs], None
            if layer.experts:
                routes, layer.experts.routes = layer.experts.routes, None
        return outputs, routes

    def final_norm(self, hidden: Tensor) -> Tensor:
        rows = hidden.to(self.dtype).reshape(-1, 1, hidden.shape[-1])
        return self._driver.final_norm(rows).view(*hidden.shape[:-1], -1)

    def draft_input(self, index: int) -> Callable[[Tensor, Tensor], Tensor]:
        """The function from the next tokens' embeddings and the last states to an MTP layer's input."""
        prefix, size = layer_prefix(index), self.checkpoint.architecture.hidden
        of_token, of_state = deepcopy(self._model.decoder.norm), deepcopy(self._model.decoder.norm)
        streams = self.row_layout.streams
        matrices = {"eh_proj": [size, 2 * size]} if streams == 1 else {x: [size, size] for x in ("e_proj", "h_proj")}
        for name, shape in ({"enorm": [size], "hnorm": [size]} | matrices).items():
            self.loader.require(f"{prefix}{name}.weight", shape)
        self.loader.fill(of_token, f"{prefix}enorm.")
        self.loader.fill(of_state, f"{prefix}hnorm.")
        weight = torch.cat([self.loader.read(f"{prefix}{name}.weight") for name in matrices], 1)

        def combine(token: Tensor, state: Tensor) -> Tensor:
            """With several streams, each is joined with the token by itself, and takes no last norm."""
            state = self.final_norm(state) if streams == 1 else self.row_layout.values(state).to(self.dtype)
            tokens, states = (x.unflatten(-1, (streams, size)) for x in (self.row_layout.values(token), state))
            return self.row_layout.rows(linear(torch.cat([of_token(tokens), of_state(states)], -1), weight).flatten(-2))

        return combine

    def _adapt(self, layer: nn.Module, prefix: str, batched: bool) -> None:
        path, modules = self.checkpoint.architecture.family.experts, dict[str, Any](layer.named_modules())
        for name, module in modules.items():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(
                    partial(lambda x, _, args: self.activation_quantizer(x, *args), prefix + name)
                )
            elif batched and is_linear_attention(module):
                run_in_batches(module, STATE_TOKENS)
            elif batched and (name == "self_attn" or (name != path and hasattr(module, "down_proj"))):
                run_in_batches(module)
            elif self.dtype is torch.bfloat16:
                fuse_rms_norm(module)
        if path in modules:
            experts = StreamedExperts(modules[path], self.loader, prefix + path, self.activation_quantizer)
            layer.set_submodule(path, experts)
