"""How the hidden state passes from block to block: as one sum, or as several streams [tokens, streams, hidden]."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import rms_norm, silu

from mlaquant.kernels.decode.reference import ReferenceKernels
from mlaquant.models import layer_prefix
from mlaquant.runtime.model_config import ModelConfig
from mlaquant.runtime.weights import Weights

Side = Literal["attention", "mlp"]
Connection = Callable[[Tensor, ReferenceKernels], AbstractContextManager[tuple[Tensor, Tensor]]]
"""It gives a block its input and what to add its output to, both in float32, and then updates the streams in place."""


class Residual:
    """The plain sum."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        self._weights, self._config = weights, config

    @staticmethod
    def of(weights: Weights, config: ModelConfig) -> "Residual":
        kinds = {"attn_res_block_size": AttentionResiduals, "hc_mult": HyperConnections, "hc_count": GatedStreams}
        return next((kind for key, kind in kinds.items() if key in config.fields), Residual)(weights, config)

    def begin(self, embedded: Tensor) -> Tensor:
        return embedded

    def connection(self, index: int, side: Side) -> Connection:
        return lambda hidden, _: nullcontext((hidden, hidden))

    def between(self, streams: Tensor) -> Tensor:
        """A float32 copy [tokens, hidden] of the state between two layers, as vLLM gives it to drafts."""
        return streams.mean(1) if streams.dim() == 3 else streams.clone()

    def end(self, streams: Tensor, kernels: ReferenceKernels) -> Tensor:
        """The input of the last norm."""
        return streams


class AttentionResiduals(Residual):
    """Kimi K3's. Stream 0 sums the outputs since a block of layers began, and the others hold the earlier sums."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self._block_size, self._last_query = config.fields["attn_res_block_size"], self._query("model.output_attn")

    def begin(self, embedded: Tensor) -> Tensor:
        streams = embedded.new_zeros(self._weights.checkpoint.architecture.streams, *embedded.shape)
        streams[0] = embedded
        return streams.transpose(0, 1)

    def connection(self, index: int, side: Side) -> Connection:
        query = self._query(layer_prefix(index) + ("mlp" if side == "mlp" else "self_attention"))
        used = 1 + -(-(index + (side == "mlp")) // self._block_size)

        def connect(streams: Tensor, _: ReferenceKernels) -> AbstractContextManager[tuple[Tensor, Tensor]]:
            mixed = self._mix(streams[:, :used], query)
            if side == "attention" and index % self._block_size == 0:
                streams[:, used] = streams[:, 0]
                streams[:, 0].zero_()
            return nullcontext((mixed, streams[:, 0]))

        return connect

    def between(self, streams: Tensor) -> Tensor:
        return streams[:, 0].clone()

    def end(self, streams: Tensor, kernels: ReferenceKernels) -> Tensor:
        return self._mix(streams, self._last_query)

    def _query(self, start: str) -> Tensor:
        hidden, values = self._config.hidden_size, self._weights.values
        return values(f"{start}_res_norm.weight", hidden).float() * values(f"{start}_res_proj.weight", 1, hidden)[0]

    def _mix(self, streams: Tensor, query: Tensor) -> Tensor:
        scores = rms_norm(streams, query.shape, eps=self._config.rms_norm_eps) @ query
        return (scores.softmax(1)[:, None] @ streams)[:, 0]


class HyperConnections(Residual):
    """DeepSeek V4's and GLM-5.3-Flash's. A doubly stochastic matrix mixes the streams at each block."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self._count, self._eps = config.fields["hc_mult"], config.fields["hc_eps"]
        self.head = self.mixer("model.hc_head.hc_", [self._count]) if config.compresses else None

    def begin(self, embedded: Tensor) -> Tensor:
        return embedded[:, None].repeat(1, self._count, 1)

    def connection(self, index: int, side: Side) -> Connection:
        count, eps, rounds = self._count, self._eps, self._config.fields["hc_sinkhorn_iters"]
        mixer = self.mixer(layer_prefix(index) + ("ffn_hc." if side == "mlp" else "attn_hc."), [count, count, count**2])

        @contextmanager
        def connect(streams: Tensor, kernels: ReferenceKernels) -> Iterator[tuple[Tensor, Tensor]]:
            before, after, among = mixer(streams).split([count, count, count**2], 1)
            sums = torch.zeros_like(inputs := self._joined(streams, before))
            yield inputs, sums
            mixed = kernels.sinkhorn(among.unflatten(1, (count, count)), rounds, eps).mT @ streams
            torch.addcmul(mixed, after.sigmoid()[..., None], sums[:, None], value=2, out=streams)

        return connect

    def end(self, streams: Tensor, kernels: ReferenceKernels) -> Tensor:
        return self._joined(streams, self.head(streams)) if self.head else streams.mean(1)

    def mixer(self, prefix: str, sizes: list[int]) -> Callable[[Tensor], Tensor]:
        """Load a function from the streams to runs of logits. Each run has one scale."""
        values, rows, eps = self._weights.values, sum(sizes), self._config.rms_norm_eps
        scales = values(f"{prefix}scale", len(sizes)).float()
        matrix = values(f"{prefix}fn", rows, self._count * self._config.hidden_size).float()
        matrix = torch.cat([run * scale for run, scale in zip(matrix.split(sizes), scales, strict=True)])
        base = values(f"{prefix}base", rows).float()
        return lambda streams: torch.addmm(base, rms_norm(streams.flatten(1), matrix.shape[1:], eps=eps), matrix.T)

    def _joined(self, streams: Tensor, logits: Tensor) -> Tensor:
        return torch.bmm((logits.sigmoid() + self._eps)[:, None], streams)[:, 0]


class GatedStreams(Residual):
    """Qwen4's. A block reads the mean of the normed streams, each under a gate for every channel."""

    def __init__(self, weights: Weights, config: ModelConfig) -> None:
        super().__init__(weights, config)
        self._count = config.fields["hc_count"]
        self._last_reader = self._reader("model.hyper_connection_mixer.")

    def begin(self, embedded: Tensor) -> Tensor:
        return embedded[:, None].repeat(1, self._count, 1)

    def connection(self, index: int, side: Side) -> Connection:
        prefix, count = f"{layer_prefix(index)}{'mlp' if side == 'mlp' else 'attn'}_hyper_connection.", self._count
        read = self._reader(prefix)
        inject = self._weights.linear(prefix, {"block_inject_weight": count}, count * self._config.hidden_size)

        @contextmanager
        def connect(streams: Tensor, kernels: ReferenceKernels) -> Iterator[tuple[Tensor, Tensor]]:
            inputs, normed = read(streams, kernels)
            yield inputs, (sums := torch.zeros_like(inputs))
            shares = (kernels.linear(normed, inject, fp32=True) / count).sigmoid()
            streams.addcmul_(shares[..., None], sums[:, None], value=2)

        return connect

    def end(self, streams: Tensor, kernels: ReferenceKernels) -> Tensor:
        return self._last_reader(streams, kernels)[0]

    def _reader(self, prefix: str) -> Callable[[Tensor, ReferenceKernels], tuple[Tensor, Tensor]]:
        """Load a function from the streams to a block's input, and to the normed streams end to end."""
        weights, width, rank = self._weights, self._count * self._config.hidden_size, self._config.fields["hc_lowrank"]
        norm = stream_norm(weights, self._config, f"{prefix}hc_norm")
        down = weights.linear(prefix, {"input_mix_weight_down": rank}, width)
        up = weights.linear(prefix, {"input_mix_weight_up": width}, rank)

        def read(streams: Tensor, kernels: ReferenceKernels) -> tuple[Tensor, Tensor]:
            normed = norm(streams).flatten(1)
            gates = kernels.linear(silu(kernels.linear(normed, down, fp32=True) / self._count), up, fp32=True)
            return (gates.sigmoid() * normed).view_as(streams).mean(1), normed

        return read


def stream_norm(weights: Weights, config: ModelConfig, module: str) -> Callable[[Tensor], Tensor]:
    """Load Qwen4's norm of each stream by itself."""
    count, hidden = config.fields["hc_count"], config.hidden_size
    weight, eps = weights.norm(module, count * hidden, config.rms_norm_eps)
    return lambda streams: rms_norm(streams, [hidden], eps=eps) * weight.view(count, hidden)
