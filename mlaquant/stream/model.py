"""A checkpoint run through transformers' layers, with one layer in memory at a time, in float32."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.transfer import Lane
from mlaquant.devices import release_host_memory
from mlaquant.errors import InputError
from mlaquant.families import EMBEDDING, HEAD, layer_prefix, split_layer
from mlaquant.stream.experts import StreamedExperts
from mlaquant.stream.stand_ins import Call, project, run_in_batches

_NOT_FOR_BUILDING = ("auto_map", "quantization_config", "model_type", "output_router_logits")

LayerResult = Any
"""What a decoder layer returns: the hidden state, or a tuple that starts with it."""


def hidden_of(result: LayerResult) -> Tensor:
    hidden: Tensor = result[0] if isinstance(result, tuple) else result
    return hidden


@contextmanager
def _config_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its validators raise classes of several libraries
        raise InputError(f"transformers rejects {checkpoint.location.folder / CONFIG}: {error}") from error


def build_config(checkpoint: Checkpoint) -> PreTrainedConfig:
    """transformers' own config class for a checkpoint. The checkpoint's code is never run."""
    # Private and *_implementation keys can name kernels on the Hub, which transformers would fetch and run.
    fields = {
        key: value
        for key, value in checkpoint.config.items()
        if key not in _NOT_FOR_BUILDING and not key.startswith("_") and not key.endswith("_implementation")
    }
    model_type = checkpoint.architecture.family.build_as or checkpoint.config["model_type"]
    dense = fields.get("first_k_dense_replace")
    with _config_errors(checkpoint):
        config: PreTrainedConfig = AutoConfig.for_model(model_type, **fields)
    if dense is not None and hasattr(config, "mlp_layer_types") and not fields.get("mlp_layer_types"):
        # transformers would assume one dense layer, where the engines count them.
        layers = range(checkpoint.architecture.layers)
        config.mlp_layer_types = ["dense" if layer < dense else "sparse" for layer in layers]
    return config


class _Stop(Exception):
    """Ends a pass once the layer in hand has run. It carries that layer's result."""


class StreamedModel:
    def __init__(self, checkpoint: Checkpoint, device: torch.device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self.config = build_config(checkpoint)
        self._lane = Lane(device)
        with torch.device("meta"), _config_errors(checkpoint):
            model = AutoModelForCausalLM.from_config(self.config, dtype=torch.float32, attn_implementation="sdpa")
        self._model = model.eval().requires_grad_(False)
        self._decoder = model.get_decoder()
        self._layers = list(self._decoder.layers)
        self._experts: dict[int, StreamedExperts] = {}
        self._disk_names = {self._module_name(name): name for name in checkpoint.weights}
        if self.config.tie_word_embeddings:
            self._disk_names.setdefault(f"{HEAD}.weight", f"{EMBEDDING}.weight")
        self._adapt_layers()
        self._check_tensors()
        # Its buffers are in no checkpoint, and were left empty on the meta device.
        self._decoder.rotary_emb = type(self._decoder.rotary_emb)(self.config).to(device)
        self._fill(self._decoder.norm, "model.norm.")

    @contextmanager
    def embedding(self, ids: Tensor) -> Iterator[None]:
        """Hold the embeddings of the tokens in `ids`, which `run_layer` and `logits` need."""
        used = ids.unique()
        rows = self._stored(f"{EMBEDDING}.weight")[used]
        self._model.set_input_embeddings(Call(lambda ids: rows[torch.searchsorted(used, ids.contiguous())].float()))
        try:
            yield
        finally:
            self._model.set_input_embeddings(nn.Identity())

    @contextmanager
    def head(self) -> Iterator[None]:
        """Hold the output head, which `logits` needs."""
        weight = self._stored(f"{HEAD}.weight")
        self._model.set_output_embeddings(Call(lambda hidden: project(hidden, weight)))
        try:
            yield
        finally:
            self._model.set_output_embeddings(nn.Identity())

    def run_layer(self, index: int, ids: Tensor, previous: LayerResult) -> tuple[LayerResult, Tensor | None]:
        """A layer's result, given the one before, and the experts [tokens, top k] that its router chose."""
        layer = self._layers[index]

        def current(*args: Any, **kwargs: Any) -> None:
            raise _Stop(layer(*args, **kwargs))

        self._fill(layer, layer_prefix(index))
        try:
            self._drive(ids, [current if i == index else _replay(previous) for i in range(len(self._layers))])
        except _Stop as stop:
            result = stop.args[0]
        finally:
            layer.to("meta")
            release_host_memory()
        routes = None
        if experts := self._experts.get(index):
            routes, experts.routes = experts.routes, None
        return result, routes

    def logits(self, ids: Tensor, hidden: Tensor) -> Tensor:
        """From the last layer's hidden state, for any slice of windows and positions."""
        return self._drive(ids, [_replay(hidden)] * len(self._layers))

    def _drive(self, ids: Tensor, layers: list[Callable[..., Any]]) -> Tensor:
        """Call the model, so that masks, positions and multipliers are transformers' own."""
        self._decoder.layers = nn.ModuleList(map(Call, layers))
        try:
            logits: Tensor = self._model(input_ids=ids, use_cache=False).logits
        finally:
            self._decoder.layers = nn.ModuleList(self._layers)
        return logits

    def _adapt_layers(self) -> None:
        architecture = self.checkpoint.architecture
        path, expert_bytes = (
            architecture.family.experts,
            3 * 4 * architecture.hidden * architecture.expert_width,
        )
        for index, layer in enumerate(self._layers):
            modules = dict(layer.named_modules())
            for name, module in modules.items():
                if name in ("self_attn.q_a_layernorm", "self_attn.kv_a_layernorm"):
                    module.variance_epsilon = self.config.rms_norm_eps  # as the engines; transformers has 1e-6
                elif name == "self_attn" or (name != path and hasattr(module, "down_proj")):
                    run_in_batches(module)
            if path in modules:
                gate = modules[path]._apply_gate
                self._experts[index] = StreamedExperts(self._read, layer_prefix(index) + path, expert_bytes, gate)
                layer.set_submodule(path, self._experts[index])

    def _check_tensors(self) -> None:
        source, weights = self.checkpoint.location.name, self.checkpoint.weights
        for name, tensor in self._model.state_dict().items():
            if name not in self._disk_names:
                raise InputError(f"{source}: {name} is missing, and the config calls for it.")
            if (shape := weights[self._disk_names[name]].shape) != tensor.shape:
                raise InputError(
                    f"{source}: {name} has the shape {list(shape)}, but the config says {list(tensor.shape)}."
                )

    def _module_name(self, name: str) -> str:
        layer, local = split_layer(name)
        renames = self.checkpoint.architecture.family.renames
        return name if layer is None else layer_prefix(layer) + renames.get(local, local)

    def _stored(self, name: str) -> Tensor:
        return self._lane.values(self.checkpoint.weights[self._disk_names[name]])

    def _read(self, name: str) -> Tensor:
        return self._stored(name).float()

    def _fill(self, module: nn.Module, prefix: str) -> None:
        module.load_state_dict({name: self._read(prefix + name) for name in module.state_dict()}, assign=True)


def _replay(result: LayerResult) -> Callable[..., LayerResult]:
    return lambda *args, **kwargs: result
