"""A checkpoint run through transformers' layers, with one layer in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.layerwise.attention import watching_cache
from mlaquant.layerwise.config import build_config, require_routable
from mlaquant.layerwise.experts import ExpertsFunction, StreamedExperts
from mlaquant.layerwise.loader import Loader
from mlaquant.layerwise.patches import (
    STATE_TOKENS,
    Call,
    build_model,
    fuse_rms_norm,
    is_linear_attention,
    project,
    replacing_layers,
    restore_rope,
    run_in_batches,
)
from mlaquant.layerwise.row_layout import RowLayout
from mlaquant.models import EMBEDDING, HEAD, layer_prefix
from mlaquant.utils.devices import release_host_memory, working_dtype


class _Reached(Exception):
    """Ends a pass at a layer, with the arguments that the layer would get."""


class HeldLayer:
    """A decoder layer whose weights, other than its routed experts', are in memory."""

    def __init__(self, model: "StreamedModel", index: int, layer: nn.Module) -> None:
        self.index, self.architecture = index, model.checkpoint.architecture
        self.device, self.dtype, self.stack = model.device, model.dtype, model.loader.stack
        self.modules = dict(layer.named_modules(prefix=layer_prefix(index).rstrip(".")))
        self.experts = next((x for x in self.modules.values() if isinstance(x, StreamedExperts)), None)
        key = self.architecture.family.residual_key
        self.residual_multiplier: float = getattr(model.config, key) if key else 1.0
        self.row_layout = model.row_layout
        self._model, self._layer = model, layer
        self._arguments: dict[torch.Size, tuple[Any, Any]] = {}

    def __call__(self, hidden: Tensor, experts: ExpertsFunction | None = None) -> Tensor:
        """Run rows [sequences, length, width], with a function in the place of the routed experts if one is given."""
        layout = self.row_layout = self._model.row_layout_of(hidden)
        if hidden.shape not in self._arguments:
            embeddings = hidden.detach()[..., : layout.hidden]
            self._arguments[hidden.shape] = self._model.arguments(self.index, inputs_embeds=embeddings)
        (_, *args), kwargs = self._arguments[hidden.shape]
        indices = layout.indices(hidden) if layout.index_count else None
        with ExitStack() as stack:
            if self.experts:
                self.experts.override = experts
                stack.callback(setattr, self.experts, "override", None)
            if indices is not None and "input_ids" in kwargs:
                kwargs = kwargs | {"input_ids": indices[..., 0]}
            elif self.architecture.shared_indices:
                kwargs = kwargs | {"prev_topk_indices": _topk_indices(hidden, indices)}
            result = self._layer(self._model.layer_input(hidden), *args, **kwargs)
        values, indices = result if isinstance(result, tuple) else (result, indices)
        return layout.rows(values.flatten(2), indices)


def _topk_indices(rows: Tensor, indices: Tensor | None) -> Tensor:
    """The positions that the last indexer picked. Where the rows hold none, each token has all up to its own."""
    sequences, length, _ = rows.shape
    if indices is not None:
        return indices[..., :length].int()
    positions = torch.arange(length, dtype=torch.int32, device=rows.device)
    return torch.minimum(positions, positions[:, None]).expand(sequences, -1, -1)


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
        self.checkpoint, self.device, self._length = checkpoint, device, length
        self.row_layout = RowLayout.of(checkpoint.architecture, length or 1)
        self.dtype = working_dtype(device) if calibrating else torch.float32
        self.config = build_config(checkpoint, mtp_layers)
        require_routable(self.config, checkpoint)
        self.loader = Loader(checkpoint, device, self.dtype, self.config.tie_word_embeddings, checked=calibrating)
        self.activation_quantizer = ActivationQuantizer(checkpoint, as_reference, enabled=not calibrating)
        self._model = build_model(checkpoint, self.config, self.dtype)
        self._decoder = self._model.get_decoder()
        self._layers = list(self._decoder.layers)
        self._returns_indices = "prev_topk_indices" in signature(self._layers[0].forward).parameters
        for index, layer in enumerate(self._layers):
            self._adapt(layer, layer_prefix(index), batched=not calibrating)
        self.loader.require_all(self._model, "")
        with replacing_layers(self._decoder, []):
            restore_rope(self._decoder, self.config, device)
        self.loader.fill(self._decoder.norm, "model.norm.")
        if self._mixer is not None:
            self.loader.fill(self._mixer, "model.hc_head.")

    @property
    def _mixer(self) -> nn.Module | None:
        """What joins V4's streams before the last norm."""
        return getattr(self._decoder, "hc_head", None)

    def row_layout_of(self, rows: Tensor) -> RowLayout:
        """How to read rows, or to make those of token ids: both have the sequences' length second."""
        return self.row_layout if self._length else RowLayout.of(self.checkpoint.architecture, rows.shape[1])

    def layer_input(self, rows: Tensor) -> Tensor:
        """The hidden state, in the shape that transformers' layers pass on."""
        values = self.row_layout.values(rows).contiguous()
        return values if self._mixer is None else values.unflatten(-1, (self.row_layout.streams, -1))

    @contextmanager
    def embedding(self, ids: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Hold the embeddings of the tokens in `ids`. It gives the function from such ids to layer 0's input."""
        used = ids.unique()
        rows = self.loader.stored(f"{EMBEDDING}.weight")[used]
        self._model.set_input_embeddings(Call(lambda x: rows[torch.searchsorted(used, x.contiguous())].to(self.dtype)))
        try:
            yield self._first_rows
        finally:
            self._model.set_input_embeddings(nn.Identity())

    @contextmanager
    def head(self, convert: bool = False) -> Iterator[Callable[[Tensor], Tensor]]:
        """Hold the output head, in its stored type or converted. It gives the function from last states to logits."""
        weight = (self.loader.read if convert else self.loader.stored)(f"{HEAD}.weight")
        apply = linear if convert else project
        self._model.set_output_embeddings(Call(lambda hidden: apply(self.activation_quantizer(HEAD, hidden), weight)))
        try:
            yield self._logits
        finally:
            self._model.set_output_embeddings(nn.Identity())

    @contextmanager
    def hold(self, index: int) -> Iterator[HeldLayer]:
        layer = self._layers[index]
        self.loader.fill(layer, layer_prefix(index))
        restore_rope(layer, self.config, self.device)
        held = HeldLayer(self, index, layer)
        try:
            yield held
        finally:
            if held.experts:
                held.experts.prefetch()
            layer.to("meta")
            release_host_memory()

    def run_layer(self, index: int, *inputs: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """A layer's output for each batch of sequences, and the experts [tokens, top k] chosen for the last."""
        with self.hold(index) as layer, watching_cache(layer.modules, self.activation_quantizer):
            outputs, routes = [layer(hidden) for hidden in inputs], None
            if layer.experts:
                routes, layer.experts.routes = layer.experts.routes, None
        return outputs, routes

    def final_norm(self, hidden: Tensor) -> Tensor:
        values = self.layer_input(hidden.to(self.dtype))
        if self._mixer is not None:
            values = self._mixer(values.flatten(0, -3)[None]).view(*hidden.shape[:-1], -1)
        normed: Tensor = self._decoder.norm(values)
        return normed

    def draft_input(self, index: int) -> Callable[[Tensor, Tensor], Tensor]:
        """The function from the next tokens' embeddings and the last states to an MTP layer's input."""
        prefix, size = layer_prefix(index), self.checkpoint.architecture.hidden
        of_token, of_state = deepcopy(self._decoder.norm), deepcopy(self._decoder.norm)
        for name, shape in (("enorm", [size]), ("hnorm", [size]), ("eh_proj", [size, 2 * size])):
            self.loader.require(f"{prefix}{name}.weight", shape)
        self.loader.fill(of_token, f"{prefix}enorm.")
        self.loader.fill(of_state, f"{prefix}hnorm.")
        weight = self.loader.read(f"{prefix}eh_proj.weight")

        def combine(token: Tensor, state: Tensor) -> Tensor:
            both = torch.cat([of_token(self.row_layout.values(token)), of_state(self.final_norm(state))], -1)
            return self.row_layout.rows(linear(both, weight))

        return combine

    def arguments(self, index: int, **inputs: Tensor) -> tuple[Any, Any]:
        """What transformers hands a layer, so that masks, positions and multipliers are its own."""

        def reached(*args: Any, **kwargs: Any) -> None:
            raise _Reached(args, kwargs)

        try:
            self._drive([lambda hidden, *_, **__: self._as_result(hidden)] * index + [reached], **inputs)
        except _Reached as stop:
            return stop.args[0], stop.args[1]
        raise AssertionError(f"the model did not call layer {index}")

    def _first_rows(self, ids: Tensor) -> Tensor:
        values = self.arguments(0, input_ids=ids)[0][0].flatten(2)
        return self.row_layout_of(ids).rows(values, None if self._mixer is None else ids[..., None])

    def _logits(self, rows: Tensor) -> Tensor:
        result = self._as_result(self.layer_input(rows))
        return self._drive([lambda *_, **__: result], inputs_embeds=rows.detach()[..., : self.row_layout.hidden])

    def _as_result(self, hidden: Tensor) -> Tensor | tuple[Tensor, None]:
        """As a layer would return it: those that can share their picked positions return them too."""
        return (hidden, None) if self._returns_indices else hidden

    def _drive(self, layers: list[Callable[..., Any]], **inputs: Tensor) -> Tensor:
        with replacing_layers(self._decoder, layers):
            logits: Tensor = self._model(**inputs, use_cache=False).logits
        return logits

    def _adapt(self, layer: nn.Module, prefix: str, batched: bool) -> None:
        path, modules = self.checkpoint.architecture.family.experts, dict[str, Any](layer.named_modules())
        for name, module in modules.items():
            if isinstance(module, nn.Linear):
                module.register_forward_pre_hook(
                    partial(lambda x, _, args: self.activation_quantizer(x, *args), prefix + name)
                )
            elif batched and is_linear_attention(name, module):
                run_in_batches(module, STATE_TOKENS)
            elif batched and (name == "self_attn" or (name != path and hasattr(module, "down_proj"))):
                run_in_batches(module)
            elif self.dtype is torch.bfloat16:
                fuse_rms_norm(module)
        if path in modules:
            gate = modules[path]._apply_gate
            layer.set_submodule(path, StreamedExperts(self.loader, prefix + path, gate, self.activation_quantizer))
