"""transformers' config for a checkpoint. The checkpoint's code is never run."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers import AutoConfig, PreTrainedConfig

from mlaquant.checkpoint.files import CONFIG
from mlaquant.checkpoint.reader import Checkpoint
from mlaquant.errors import InputError

_NOT_FOR_BUILDING = ("auto_map", "quantization_config", "model_type", "output_router_logits")


@contextmanager
def config_errors(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its validators raise classes of several libraries
        raise InputError(f"transformers rejects {checkpoint.location.folder / CONFIG}: {error}") from error


def build_config(checkpoint: Checkpoint, draft_layers: int = 0) -> PreTrainedConfig:
    """Draft layers are added as further layers like the last."""
    # Private and *_implementation keys can name kernels on the Hub, which transformers would fetch and run.
    fields = {
        key: value
        for key, value in checkpoint.config.items()
        if key not in _NOT_FOR_BUILDING and not key.startswith("_") and not key.endswith("_implementation")
    }
    fields["num_hidden_layers"] = layers = checkpoint.architecture.layers + draft_layers
    for key in ("mlp_layer_types", "layer_types"):
        if isinstance(kinds := fields.get(key), list):
            fields[key] = kinds + kinds[-1:] * draft_layers
    model_type = checkpoint.architecture.family.build_as or checkpoint.config["model_type"]
    if model_type == "deepseek_v3" and fields.get("index_topk"):  # engines go by this field, whatever the name
        model_type = "deepseek_v32"
    dense = fields.get("first_k_dense_replace")
    with config_errors(checkpoint):
        config: PreTrainedConfig = AutoConfig.for_model(model_type, **fields)
    if dense is not None and hasattr(config, "mlp_layer_types") and not fields.get("mlp_layer_types"):
        # transformers would assume one dense layer, where the engines count them.
        config.mlp_layer_types = ["dense" if layer < dense else "sparse" for layer in range(layers)]
    return config
