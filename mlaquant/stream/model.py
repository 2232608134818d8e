"""A checkpoint run through transformers' layers, with one layer in memory at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import AutoModelForCausalLM

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.devices import release_host_memory, working_dtype
from mlaquant.families import EMBEDDING, HEAD, layer_prefix
from mlaquant.stream.attention import ATTENTION, watching_cache
from mlaquant.stream.config import build_config, config_errors
from mlaquant.stream.experts import ExpertsFunction, StreamedExperts
from mlaquant.stream.loader import Loader
from mlaquant.stream.rounding import Rounding
from mlaquant.stream.stand_ins import Call, project, run_in_batches


class _Reached(Exception):
    """Ends a pass at a layer. It carries the arguments that the layer would get."""


class HeldLayer:
    """A decoder layer whose weights, other than its routed experts', are in memory."""

    def __init__(self, model: "StreamedModel", index: int, layer: nn.Module) -> None:
        self.index, self.architecture = index, model.checkpoint.architecture
        self.device, self.dtype, self.stack = model.device, model.dtype, model.loader.stack
        self.modules = dict(layer.named_modules(prefix=layer_prefix(index).rstrip(".")))
        self.experts = next((x for x in self.modules.values() if isinstance(x, StreamedExperts)), None)
        key = self.architecture.family.residual_key
        self.residual_multiplier: float = getattr(model.config, key) if key else 1.0
        self._model, self._layer = model, layer
        self._arguments: dict[torch.Size, tuple[Any, Any]] = {}

    def __call__(self, hidden: Tensor, experts: ExpertsFunction | None = None) -> Tensor:
        """Run [windows, length, hidden], with a function in the place of the routed experts if one is given."""
        if hidden.shape not in self._arguments:
            self._arguments[hidden.shape] = self._model.arguments(self.index, inputs_embeds=hidden.detach())
        (_, *args), kwargs = self._arguments[hidden.shape]
        if self.experts:
            self.experts.instead = experts
        try:
            result: Tensor = self._layer(hidden, *args, **kwargs)
        finally:
            if self.experts:
                self.experts.instead = None
        return result


class StreamedModel:
    """To judge, it computes in float32 and rounds activations as the checkpoint declares.

    To calibrate, it computes in BF16 on a GPU, refuses damaged weights, and leaves batching to the caller.
    """

    def __init__(self, checkpoint: Checkpoint, device: torch.device, calibrating: bool = False, drafts: int = 0):
        self.checkpoint, self.device = checkpoint, device
        self.dtype = working_dtype(device) if calibrating else torch.float32
        self.config = build_config(checkpoint, drafts)
        self.loader = Loader(checkpoint, device, self.dtype, self.config.tie_word_embeddings, checked=calibrating)
        self.rounding = Rounding(checkpoint)
        with torch.device("meta"), config_errors(checkpoint):
            model = AutoModelForCausalLM.from_config(self.config, dtype=self.dtype, attn_implementation=ATTENTION)
        self._model = model.eval().requires_grad_(False)
        self._decoder = model.get_decoder()
        self._layers = list(self._decoder.layers)
        for index, layer in enumerate(self._layers):
            self._adapt(layer, layer_prefix(index), batched=not calibrating)
        for name, tensor in self._model.state_dict().items():
            self.loader.require(name, tensor.shape)
        # Its buffers are in no checkpoint, and were left empty on the meta device.
        self._decoder.rotary_emb = type(self._decoder.rotary_emb)(self.config).to(device)
        self.loader.fill(self._decoder.norm, "model.norm.")

    @contextmanager
    def embedding(self, ids: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Hold the embeddings of the tokens in `ids`. It gives the function from such ids to layer 0's input."""
        used = ids.unique()
        rows = self.loader.stored(f"{EMBEDDING}.weight")[used]
        self._model.set_input_embeddings(Call(lambda x: rows[torch.searchsorted(used, x.contiguous())].to(self.dtype)))
        try:
            yield lambda ids: self.arguments(0, input_ids=ids)[0][0]
        finally:
            self._model.set_input_embeddings(nn.Identity())

    @contextmanager
    def head(self, convert: bool = False) -> Iterator[Callable[[Tensor], Tensor]]:
        """Hold the output head, in its stored type or converted. It gives the function from last states to logits."""
        weight = (self.loader.read if convert else self.loader.stored)(f"{HEAD}.weight")
        apply = linear if convert else project
        self._model.set_output_embeddings(Call(lambda hidden: apply(self.rounding(HEAD, hidden), weight)))
        try:
            yield lambda hidden: self._drive([lambda *_, **__: hidden], inputs_embeds=hidden.detach())
        finally:
            self._model.set_output_embeddings(nn.Identity())

    @contextmanager
    def hold(self, index: int) -> Iterator[HeldLayer]:
        layer = self._layers[index]
        self.loader.fill(layer, layer_prefix(index))
        try:
            yield HeldLayer(self, index, layer)
        finally:
            layer.to("meta")
            release_host_memory()

    def run_layer(self, index: int, *inputs: Tensor) -> tuple[list[Tensor], Tensor | None]:
        """A layer's output for each batch of windows, and the experts [tokens, top k] chosen for the last."""
        with self.hold(index) as layer, watching_cache(layer.modules, self.rounding):
            outputs, routes = [layer(hidden) for hidden in inputs], None
            if layer.experts:
                routes, layer.experts.routes = layer.experts.routes, None
        return outputs, routes

    def final_norm(self, hidden: Tensor) -> Tensor:
        normed: Tensor = self._decoder.norm(hidden.to(self.dtype))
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
        return lambda token, state: linear(torch.cat([of_token(token), of_state(self.final_norm(state))], -1), weight)

    def arguments(self, index: int, **inputs: Tensor) -> tuple[Any, Any]:
        """What transformers hands a layer, so that masks, positions and multipliers are its own."""

        def reached(*args: Any, **kwargs: Any) -> None:
            raise _Reached(args, kwargs)

        try:
            self._drive([lambda hidden, *_, **__: hidden] * index + [reached], **inputs)
        except _Reached as stop:
            return stop.args[0], stop.args[1]
        raise AssertionError(f"the model did not call layer {index}")

    def _drive(self, layers: list[Callable[..., Any]], **inputs: Tensor) -> Tensor:
        self._decoder.layers = nn.ModuleList(map(Call, layers))
        try:
            logits: Tensor = self._model(**inputs, use_cache=False).logits
        finally:
            self._decoder.layers = nn.ModuleList(self._layers)
        return logits

    def _adapt(self, layer: nn.Module, prefix: str, batched: bool) -> None:
        path, modules = self.checkpoint.architecture.family.experts, dict[str, Any](layer.named_modules())
        for name, module in modules.items():
            if name in ("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"):
                module.variance_epsilon = self.config.rms_norm_eps  # as the engines; transformers has 1e-6
            elif isinstance(module, nn.Linear):
                module.register_forward_pre_hook(partial(lambda x, _, args: self.rounding(x, *args), prefix + name))
            elif batched and (name == "self_attn" or (name != path and hasattr(module, "down_proj"))):
                run_in_batches(module)
        if path in modules:
            gate = modules[path]._apply_gate
            layer.set_submodule(path, StreamedExperts(self.loader, prefix + path, gate, self.rounding))
