"""Model families: their tensors, names, kinds of layer and config keys, and what the engines demand of each."""

from mlaquant.models.architecture import MTP_KEYS, Architecture
from mlaquant.models.config import FAMILY_KEY, misfit_routing, text_config
from mlaquant.models.families import FAMILIES, Unsupported, family_of
from mlaquant.models.family import Family
from mlaquant.models.linears import EXPERT_LINEARS, Linear, Role
from mlaquant.models.names import EMBEDDING, HEAD, Naming, layer_prefix, split_layer

__all__ = [
    "EMBEDDING",
    "EXPERT_LINEARS",
    "FAMILIES",
    "FAMILY_KEY",
    "HEAD",
    "MTP_KEYS",
    "Architecture",
    "Family",
    "Linear",
    "Naming",
    "Role",
    "Unsupported",
    "family_of",
    "layer_prefix",
    "misfit_routing",
    "split_layer",
    "text_config",
]
