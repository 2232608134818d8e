"""The runner for attention that our kernels lack: transformers' layers and caches around our packed matrices.

A step's tokens pass through a layer as one row, so the experts are read once. Only attention takes them apart.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from mlaquant.kernels.decode.operands import Matrix
from mlaquant.layerwise.attention import watching_cache
from mlaquant.layerwise.config import build_config
from mlaquant.layerwise.loader import Loader
from mlaquant.layerwise.patches import ATTENTION_MODULES, Call, build_model, replacing_layers, restore_rope
from mlaquant.models import EMBEDDING, HEAD, layer_prefix
from mlaquant.runtime import hf_modules
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.experts import ExpertPlacement, load_layers
from mlaquant.runtime.model_config import Limits
from mlaquant.runtime.model_runner import ModelRunner, RunnerOutput
from mlaquant.runtime.weights import Weights
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import InputError, explained
from mlaquant.utils.progress import Progress

_Arguments = dict[str, Any]


class _PerChunk(list[Any]):
    """An argument of a layer, for each chunk. Layers hand it on to their attention unread."""


class _Captured(Exception):
    """Ends a pass once the last layer's arguments are known."""


class HFRunner(ModelRunner):
    """It computes in float32 between the products. A cache cannot be cut back, so it verifies no draft."""

    def __init__(
        self, weights: Weights, gpu_experts: int | None = None, ranks: Ranks = ALONE, progress: Progress | None = None
    ) -> None:
        checkpoint = weights.checkpoint
        super().__init__(Limits.of(checkpoint), weights.device, ranks)
        self._config = build_config(checkpoint)
        self._model = build_model(checkpoint, self._config, torch.float32)
        self._decoder = self._model.get_decoder()
        self._cache_key = "cache" if "cache" in signature(self._decoder.forward).parameters else "past_key_values"
        self._layers, self._decoder.layers = list(self._decoder.layers), nn.ModuleList()
        self._caches: dict[int, tuple[DynamicCache, int]] = {}
        """Each row's KV cache, with its length."""
        self._sizes: list[int] = []
        self._watches = ExitStack()

        loader = Loader(checkpoint, weights.device, torch.float32, tied=False, checked=False)
        self._load_ends(weights)
        self._fill(loader, self._decoder, "model.")
        load = partial(self._load_layer, weights, loader)
        load_layers(weights, range(len(self._layers)), gpu_experts, load, progress)

    def reserve(self, rows: int, length: int) -> None:
        self._broadcast_call("reserve", rows, length)
        self._caches.clear()

    def release(self, row: int, length: int) -> list[int]:
        self._broadcast_call("release", row, length)
        return self._ranks.all_gather_int(min(length, self._caches.pop(row, (None, 0))[1]))

    @torch.no_grad()
    def step(
        self,
        chunks: Sequence[SequenceChunk],
        states: Tensor | None = None,
        last_only: bool = False,
        ids: Tensor | None = None,
    ) -> RunnerOutput:
        """Run one step. Each chunk begins its sequence, or goes on from its end. The states have no width."""
        self._broadcast_call("step", chunks, None, last_only)
        tokens = torch.tensor([[token for chunk in chunks for token in chunk.tokens]], device=self._device)
        with explained("decoding; --batch-size sets how many caches there are"):
            logits = self._run_or_fall_back(chunks, tokens, last_only)[0]
        return RunnerOutput(logits.new_empty(sum(self._sizes), 0), logits)

    @torch.no_grad()
    def step_rows(self, ids: Tensor, position: int) -> Tensor:
        """The rows are one batch of transformers', with one cache."""
        return self._run_or_fall_back([SequenceChunk(0, position, [0])], ids[:, None], False)[:, 0]

    def _run_or_fall_back(self, chunks: Sequence[SequenceChunk], ids: Tensor, last_only: bool) -> Tensor:
        self._sizes = [len(chunk.tokens) for chunk in chunks]
        try:
            return self._run(chunks, ids, last_only)
        except Exception as error:
            if any(chunk.start for chunk in chunks) or not self._fall_back(error):  # a cache is half changed
                raise
            return self._run(chunks, ids, last_only)

    def _run(self, chunks: Sequence[SequenceChunk], ids: Tensor, last_only: bool) -> Tensor:
        if not chunks:
            return torch.empty(1, 0, self.limits.vocab_size, device=self._device)
        inputs, arguments = zip(*map(self._layer_arguments, chunks, ids.split(self._sizes, 1)), strict=True)
        hidden = torch.cat(inputs, 1)
        for layer, *calls in zip(self._layers, *arguments, strict=True):
            given = {key: ids if key == "input_ids" else _PerChunk(call[key] for call in calls) for key in calls[0]}
            hidden = layer(hidden, **given)
        if last_only:
            lasts = torch.tensor(self._sizes, device=self._device).cumsum(0) - 1
            hidden, ids = hidden[:, lasts], ids[:, lasts]
        with replacing_layers(self._decoder, [lambda *_, **__: hidden]):
            logits: Tensor = self._model(ids, use_cache=False).logits
        return logits

    def _layer_arguments(self, chunk: SequenceChunk, ids: Tensor) -> tuple[Tensor, list[_Arguments]]:
        """Return layer 0's input, and the masks, positions and cache that transformers would hand each layer."""
        cache, length = self._caches[chunk.row] if chunk.start else (DynamicCache(config=self._config), 0)
        assert chunk.start == length
        self._caches[chunk.row] = cache, length + len(chunk.tokens)
        inputs, calls = list[Tensor](), list[_Arguments]()

        def capture(hidden: Tensor, **arguments: Any) -> Tensor:
            inputs.append(hidden)
            calls.append(arguments)
            if len(calls) == len(self._layers):
                raise _Captured
            return hidden

        with replacing_layers(self._decoder, [capture] * len(self._layers)), suppress(_Captured):
            self._decoder(input_ids=ids, use_cache=True, **{self._cache_key: cache})
        return inputs[0], calls

    def _attend(self, forward: Callable[..., Any], hidden_states: Tensor, **arguments: Any) -> Any:
        results = [
            forward(hidden_states=own, **{key: x[i] if isinstance(x, _PerChunk) else x for key, x in arguments.items()})
            for i, own in enumerate(hidden_states.split(self._sizes, 1))
        ]
        return torch.cat(results, 1) if torch.is_tensor(results[0]) else (torch.cat([x for x, _ in results], 1), None)

    def _load_ends(self, weights: Weights) -> None:
        vocab_size, hidden = self.limits.vocab_size, self._config.hidden_size
        table, tied = weights.values(f"{EMBEDDING}.weight", vocab_size, hidden), self._config.tie_word_embeddings
        head = Matrix("plain", table[None]) if tied else weights.linear("", {HEAD: vocab_size}, hidden)
        self._model.set_input_embeddings(Call(lambda ids: table[ids].float()))
        self._model.set_output_embeddings(hf_modules.packed_linear(head, lambda: self.kernels))

    def _load_layer(self, weights: Weights, loader: Loader, index: int, placement: ExpertPlacement) -> None:
        layer, prefix, architecture = self._layers[index], layer_prefix(index), weights.checkpoint.architecture
        modules, kernels = dict[str, Any](layer.named_modules()), lambda: self.kernels
        for name, module in modules.items():
            if name in ATTENTION_MODULES:
                module.forward = partial(self._attend, module.forward)
            elif name == architecture.family.experts:
                block = modules[name.rpartition(".")[0]]
                layer.set_submodule(name, hf_modules.experts(weights, prefix, block, module, placement, kernels))
            elif isinstance(module, nn.Linear) and weights.has(f"{prefix}{name}.weight"):
                layer.set_submodule(name, hf_modules.linear(weights, prefix + name, module, kernels))
        self._fill(loader, layer, prefix)
        for name, table in layer.named_buffers():
            if name.endswith("tid2eid") and not 0 <= table.min() <= table.max() < architecture.experts:
                raise InputError(f"{prefix}{name} names experts beyond the config's {architecture.experts}.")
        if "kv_cache" in weights.activation_quantizer.simulated:
            named = dict(layer.named_modules(prefix=prefix.rstrip(".")))
            self._watches.enter_context(watching_cache(named, weights.activation_quantizer))

    def _fill(self, loader: Loader, module: nn.Module, prefix: str) -> None:
        """Load the weights of the modules that are still transformers' own."""
        loader.require_all(module, prefix)
        loader.fill(module, prefix)
        restore_rope(module, self._config, self._device)
