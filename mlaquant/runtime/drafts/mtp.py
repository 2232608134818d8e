"""A checkpoint's first multi-token prediction (MTP) layer, as a model of its own."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.checkpoint.stacks import unstack
from mlaquant.checkpoint.weights import Weight
from mlaquant.formats.tensors import TensorRef
from mlaquant.layerwise.activation_quantizer import ActivationQuantizer
from mlaquant.models import Family, layer_prefix
from mlaquant.runtime.forward_context import ForwardContext
from mlaquant.runtime.model import Model, Tap
from mlaquant.runtime.residuals import AttentionResiduals, Residual
from mlaquant.runtime.weights import Weights
from mlaquant.utils.errors import InputError


def with_mtp_layer(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with its first MTP layer under the names of one more layer. It is an error if it has none."""
    checkpoint = replace(checkpoint, architecture=checkpoint.architecture.with_mtp_names())
    family, layer = checkpoint.architecture.family, layer_prefix(checkpoint.architecture.layers)
    checkpoint = with_draft_names(checkpoint, {x.format(layer[:-1]): disk for x, disk in family.draft_names.items()})
    if (needed := f"{layer}{'e_proj' if _joins_streams(family) else 'eh_proj'}.weight") not in checkpoint.weights:
        raise InputError(
            f"{checkpoint.location.name} has no MTP layer: {checkpoint.architecture.family.naming.on_disk(needed)} is "
            "missing. Drop --draft, or give a draft checkpoint."
        )
    return checkpoint


def with_draft_names(checkpoint: Checkpoint, names: Mapping[str, str]) -> Checkpoint:
    """The checkpoint with its draft's tensors under common names. `names` gives more of those their names on disk."""
    architecture, family = checkpoint.architecture, checkpoint.architecture.family
    naming = replace(family.naming, outer={**family.naming.outer, **names})
    architecture = replace(architecture, family=replace(family, naming=naming))
    longer = replace(architecture, layers=architecture.layers + 1)  # a derived family cuts stacks only in its layers
    weights, replaced = dict[str, Weight](), tuple(names)
    for key, weight in checkpoint.weights.items():
        if not architecture.mtp_prefix(key):
            if not key.startswith(replaced):  # or the model's own would hide that the layer's is missing
                weights[key] = weight
        elif isinstance(weight, TensorRef) and ".experts." in key and len(weight.shape) == 3:
            weights |= unstack(weight, longer)
        else:
            weights[naming.common(key)] = weight
    return replace(checkpoint, architecture=architecture, weights=weights)


def draft_weights(checkpoint: Checkpoint, model: Model) -> Weights:
    """For the model's own draft, whose inputs are rounded if the model's are."""
    quantizer = ActivationQuantizer(checkpoint, enabled=bool(model.weights.activation_quantizer.simulated))
    return Weights(checkpoint, model.weights.io, quantizer, model.weights.ranks)


def _joins_streams(family: Family) -> bool:
    """Whether the layer goes on from the model's streams. It then has its own module to join them."""
    return any(name.startswith("model.") for name in family.draft_names)


class MtpModel(Model):
    """As in the engines, it uses the model's embedding and head.

    Most join a token and the model's final state in `eh_proj`, Kimi K3's before the last norm. DeepSeek V4's and
    Qwen4's go on from its streams.
    """

    def __init__(self, model: Model) -> None:
        checkpoint, config = with_mtp_layer(model.weights.checkpoint), model.config
        self.weights = weights = draft_weights(checkpoint, model)
        index, hidden_size, window = checkpoint.architecture.layers, config.hidden_size, config.sliding_window
        if window and not config.compresses:  # MiMo's slides
            config = replace(config, sliding_window=window._replace(layers=frozenset([index])))
        self.config, self.gpu_experts, self.device, self.dtype = config, model.gpu_experts, model.device, model.dtype
        self.embedding, self.head, self.tap, prefix = model.embedding, model.head, None, layer_prefix(index)

        self._has_streams, self.state_size = _joins_streams(checkpoint.architecture.family), hidden_size
        if self._has_streams:
            self.state_size *= config.fields.get("hc_mult") or config.fields.get("hc_count", 1)
            self._e_proj, self._h_proj = (weights.linear(prefix, {f"{x}_proj": hidden_size}, hidden_size) for x in "eh")
            model.tap, self.tap = (Tap([x], lambda found, _: found[0].flatten(1), streams=True) for x in (index, 1))
        else:
            self._eh_proj = weights.linear(prefix, {"eh_proj": hidden_size}, 2 * hidden_size)
        if isinstance(model.residual, AttentionResiduals):
            model.tap = Tap([index], lambda found, kernels: model.residual.end(found[0], kernels), streams=True)
            self.tap = Tap([1], lambda found, _: found[0])
        self._enorm, eps = self._read_norm(f"{prefix}enorm"), config.rms_norm_eps
        self._hnorm = weights.norm(f"{prefix}hnorm", hidden_size if config.norms_inputs else self.state_size, eps)
        self._norm = self._read_norm(f"{prefix}shared_head.norm") if config.norms_inputs else None
        self.residual = (Residual.of if self._has_streams else Residual)(weights, config)
        self._layers = self._read_layers([index], None)

    def _begin(self, ctx: ForwardContext, states: Tensor | None, padding: Tensor) -> Tensor:
        assert states is not None
        kernels = ctx.kernels
        token = kernels.normalize(self.embedding.index_select(0, ctx.ids).float(), self._enorm)
        states = kernels.normalize(states.view(-1, len(self._hnorm.weight)), self._hnorm)
        if not self._has_streams:
            return kernels.linear(torch.cat([token, states], 1), self._eh_proj, fp32=True).masked_fill_(padding, 0)
        streams = kernels.linear(states.view(-1, token.shape[1]), self._h_proj, fp32=True)
        streams = torch.unflatten(streams, 0, (len(token), -1))
        return streams.add_(kernels.linear(token, self._e_proj, fp32=True)[:, None]).masked_fill_(padding[..., None], 0)
