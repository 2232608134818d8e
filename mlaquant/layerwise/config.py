"""transformers' config for a checkpoint. The checkpoint's code is never run."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from importlib import import_module

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.models import misfit_routing
from mlaquant.models.config import buildable
from mlaquant.models.derived.family import Derived
from mlaquant.utils.errors import InputError


@contextmanager
def config_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its validators raise classes of several libraries
        raise InputError(f"transformers rejects {checkpoint.location.folder / CONFIG}: {error}") from error


def build_config(checkpoint: Checkpoint, mtp_layers: int = 0) -> PreTrainedConfig:
    """Build transformers' config. MTP layers are added as further layers, by default like the last."""
    family = checkpoint.architecture.family
    family.require_runnable()
    if mtp_layers and (family.derived or family.own_model):
        raise InputError(
            f"transformers does not build the MTP layers of {family.title}, so they cannot be calibrated. Drop "
            "--quantize-mtp, or give --method search and a format without static input scales."
        )
    if family.own_model:
        import_module(f"{__package__}.{family.own_model}")
    if isinstance(family, Derived):
        text: PreTrainedConfig = deepcopy(family.disk.model.decoder.config)
        return text
    fields = deepcopy(buildable(checkpoint.text_config))  # transformers adds to the RoPE settings in place
    fields.pop("model_type", None)
    fields["num_hidden_layers"] = layers = checkpoint.architecture.layers + mtp_layers
    with config_errors(checkpoint):
        fields |= family.transformers_keys(fields)
    for key in ("mlp_layer_types", "layer_types"):
        if isinstance(kinds := fields.get(key), list):
            fields[key] = kinds + kinds[-1:] * mtp_layers
    if isinstance(kinds := fields.get("indexer_types"), list):
        fields["indexer_types"] = kinds + ["full"] * mtp_layers
    if family.is_mla:  # engines ignore this key for MLA, where transformers would repeat the heads by it
        fields["num_key_value_heads"] = checkpoint.architecture.heads
    model_type = family.transformers_type(checkpoint.text_config)
    if model_type not in CONFIG_MAPPING:
        raise InputError(
            f"{checkpoint.location.name} cannot be run: transformers has no model of the type {model_type!r}, and "
            "mlaquant never runs a checkpoint's model code. Name one that computes the same as 'build_as' in the "
            "recipe's 'family', or do without calibration, 'validate' and 'generate'."
        )
    dense = fields.get("first_k_dense_replace")
    with config_errors(checkpoint):
        config: PreTrainedConfig = AutoConfig.for_model(model_type, **fields)
    if dense is not None and hasattr(config, "mlp_layer_types") and not fields.get("mlp_layer_types"):
        # transformers would assume one dense layer, where the engines count them.
        config.mlp_layer_types = ["dense" if layer < dense else "sparse" for layer in range(layers)]
    for key, kind in family.mtp_kinds.items() if mtp_layers else ():
        setattr(config, key, getattr(config, key)[: layers - mtp_layers] + [kind] * mtp_layers)
    return config


def require_routable(config: PreTrainedConfig, checkpoint: Checkpoint) -> None:
    """transformers finds these only inside a forward pass, and then names no key."""
    for key, problem in misfit_routing(config.to_dict(), checkpoint.architecture.experts):
        raise InputError(f"{checkpoint.location.folder / CONFIG}: '{key}' is {problem}. Correct it.")
