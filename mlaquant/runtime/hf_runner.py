"""The runner for attention that our kernels lack: transformers' layers and caches around our packed matrices.

In a described family only attention takes a step's sequences apart, so the experts are read once. Any part of a derived
one may keep a state, so there each sequence passes through the decoder by itself.
"""

from collections.abc import Callable, Sequence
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
from mlaquant.layerwise.patches import replacing_forward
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


class _BySequence(list[Any]):
    """An argument of a layer, for each sequence. The layer hands it on to its attention unread."""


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
        self._joins = self._family.described and all(
            hasattr(x, "self_attn") and signature(x.forward).return_annotation is Tensor for x in self._layers
        )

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
        each = ids.split([len(chunk.tokens) for chunk in chunks], 1)
        if self._joins and len(chunks) > 1:
            states = self._run_joined(chunks, each)
        else:
            states = [self._decode(self._layers, *pair) for pair in zip(chunks, each, strict=True)]
        return self._model.logits(torch.cat([x[:, -1:] if last_only else x for x in states], 1), self._head)

    def _decode(self, layers: Sequence[Callable[..., Any]], chunk: SequenceChunk, ids: Tensor) -> Tensor:
        cache, length = self._caches[chunk.row] if chunk.start else (None, 0)
        assert chunk.start == length
        output = self._model.run(layers, input_ids=ids, use_cache=True, **{self._cache_key: cache})
        self._caches[chunk.row] = getattr(output, self._cache_key), length + len(chunk.tokens)
        states: Tensor = output.last_hidden_state
        return states

    def _run_joined(self, chunks: Sequence[SequenceChunk], ids: Sequence[Tensor]) -> list[Tensor]:
        """Note what transformers hands each layer for each sequence, and then run the layers on all tokens at once."""
        noted, count, sizes = list[dict[str, Any]](), len(self._layers), [x.shape[1] for x in ids]

        def note(layer: nn.Module, hidden: Tensor, *given: Any, **named: Any) -> Tensor:
            noted.append(dict(zip(signature(layer.forward).parameters, (hidden, *given), strict=False)) | named)
            return hidden

        def attend(forward: Callable[..., Any], hidden_states: Tensor, **named: Any) -> tuple[Tensor, None]:
            outputs = [
                forward(own, **{key: x[i] if isinstance(x, _BySequence) else x for key, x in named.items()})[0]
                for i, own in enumerate(hidden_states.split(sizes, 1))
            ]
            return torch.cat(outputs, 1), None

        for pair in zip(chunks, ids, strict=True):
            self._decode([partial(note, layer) for layer in self._layers], *pair)
        hidden = torch.cat([next(iter(call.values())) for call in noted[::count]], 1)
        for index, layer in enumerate(self._layers):
            named = {key: _BySequence(call[key] for call in noted[index::count]) for key in list(noted[index])[1:]}
            with replacing_forward(layer.self_attn, partial(attend, layer.self_attn.forward)):
                hidden = layer(hidden, **named)
        rows = hidden.transpose(0, 1)  # as sequences of one token, they need no large masks
        normed = self._model.run([lambda *_, **__: rows], inputs_embeds=rows).last_hidden_state
        return list(normed.transpose(0, 1).split(sizes, 1))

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
