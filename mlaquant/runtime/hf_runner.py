"""The runner for attention that our kernels lack: transformers' layers and caches around our packed matrices.

Any part of a model may keep a state there, so each sequence of a step passes through the decoder by itself.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from mlaquant.kernels.decode.operands import Matrix
from mlaquant.layerwise.attention import watching_cache
from mlaquant.layerwise.config import build_config
from mlaquant.layerwise.loader import Loader
from mlaquant.layerwise.text_model import TextModel
from mlaquant.models import EMBEDDING, HEAD, layer_prefix
from mlaquant.runtime import hf_modules
from mlaquant.runtime.block_manager import SequenceChunk
from mlaquant.runtime.experts import ExpertPlacement, load_layers
from mlaquant.runtime.model_config import Limits
from mlaquant.runtime.model_runner import ModelRunner, RunnerOutput
from mlaquant.runtime.weights import Weights
from mlaquant.utils.distributed import ALONE, Ranks
from mlaquant.utils.errors import explained
from mlaquant.utils.progress import Progress


class HFRunner(ModelRunner):
    """It computes in float32 between the products. A cache cannot be cut back, so it verifies no draft."""

    def __init__(
        self, weights: Weights, gpu_experts: int | None = None, ranks: Ranks = ALONE, progress: Progress | None = None
    ) -> None:
        checkpoint = weights.checkpoint
        super().__init__(Limits.of(checkpoint), weights.device, ranks)
        self._model = TextModel.of(checkpoint, build_config(checkpoint), torch.float32)
        self._layers, self._family = self._model.layers, checkpoint.architecture.family
        self._cache_key = "cache" if "cache" in signature(self._model.decoder.forward).parameters else "past_key_values"
        self._caches: dict[int, tuple[Any, int]] = {}
        """Each row's KV cache, with its length."""
        self._watches = ExitStack()

        loader = Loader(checkpoint, weights.device, torch.float32, checked=False)
        self._model.fill_ends(loader)
        self._load_ends(weights, loader)
        load = partial(self._load_layer, weights, loader)
        load_layers(weights, range(len(self._layers)), gpu_experts, load, progress)

    def reserve(self, rows: int, length: int, rollback: int = 0) -> None:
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
        return RunnerOutput(logits.new_empty(tokens.shape[1], 0), logits)

    @torch.no_grad()
    def step_rows(self, ids: Tensor, position: int) -> Tensor:
        """The rows are one batch of transformers', with one cache."""
        return self._run_or_fall_back([SequenceChunk(0, position, [0])], ids[:, None], False)[:, 0]

    def _run_or_fall_back(self, chunks: Sequence[SequenceChunk], ids: Tensor, last_only: bool) -> Tensor:
        if not chunks:
            return torch.empty(1, 0, self.limits.vocab_size, device=self._device)
        try:
            return self._run(chunks, ids, last_only)
        except Exception as error:
            if any(chunk.start for chunk in chunks) or not self._fall_back(error):  # a cache is half changed
                raise
            return self._run(chunks, ids, last_only)

    def _run(self, chunks: Sequence[SequenceChunk], ids: Tensor, last_only: bool) -> Tensor:
        states = []
        for chunk, own in zip(chunks, ids.split([len(chunk.tokens) for chunk in chunks], 1), strict=True):
            cache, length = self._caches[chunk.row] if chunk.start else (None, 0)
            assert chunk.start == length
            output = self._model.run(self._layers, input_ids=own, use_cache=True, **{self._cache_key: cache})
            self._caches[chunk.row] = getattr(output, self._cache_key), length + len(chunk.tokens)
            states.append(output.last_hidden_state[:, -1:] if last_only else output.last_hidden_state)
        return self._model.logits(torch.cat(states, 1), self._head)

    def _load_ends(self, weights: Weights, loader: Loader) -> None:
        architecture = weights.checkpoint.architecture
        table = weights.values(f"{EMBEDDING}.weight", *weights.checkpoint.weights[f"{EMBEDDING}.weight"].shape)
        if architecture.tied_head:
            head = Matrix("plain", table[None])
        elif f"{HEAD}.weight" in self._family.conversions:
            head = Matrix("plain", loader.stored(f"{HEAD}.weight").to(weights.dtype)[None])
        else:
            head = weights.linear(
                "", {HEAD: weights.checkpoint.weights[f"{HEAD}.weight"].shape[0]}, architecture.hidden
            )
        self._model.hold_embedding(table)
        self._head = hf_modules.product(head, lambda: self.kernels)

    def _load_layer(self, weights: Weights, loader: Loader, index: int, placement: ExpertPlacement) -> None:
        layer, prefix, architecture = self._layers[index], layer_prefix(index), weights.checkpoint.architecture
        modules, kernels = dict[str, Any](layer.named_modules()), lambda: self.kernels
        for name, module in modules.items():
            if name == self._family.experts:
                layer.set_submodule(name, hf_modules.PackedExperts(weights, prefix, module, placement, kernels))
            elif isinstance(module, nn.Linear) and self._is_multiplied(weights, prefix + name):
                layer.set_submodule(name, hf_modules.linear(weights, prefix + name, module, kernels))
        loader.require_all(layer, prefix)
        self._model.fill(loader, layer, prefix)
        if "kv_cache" in weights.activation_quantizer.simulated:
            attentions = {name: modules[name.removeprefix(prefix)] for name in architecture.attentions(index)}
            self._watches.enter_context(watching_cache(attentions, weights.activation_quantizer))

    def _is_multiplied(self, weights: Weights, name: str) -> bool:
        """Whether the kernels take a linear. A derived family's code may read any other one's weight itself."""
        architecture = weights.checkpoint.architecture
        return weights.has(f"{name}.weight") and (not self._family.derived or bool(architecture.linear(name)))
