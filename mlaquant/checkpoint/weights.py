"""One view of a checkpoint's weights, whether experts are stacked and whether tensors are packed."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from mlaquant.checkpoint.by_heads import by_heads
from mlaquant.checkpoint.ngram import is_table_part, tables_in
from mlaquant.checkpoint.stacks import EXPERT_KEYS, unstack
from mlaquant.formats.base import Format
from mlaquant.formats.layouts import ACTIVATION_SCALES, BESIDE_QWEIGHT, PARTS, Packed, recognise
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import EMBEDDING, HEAD, Architecture, Role, layer_prefix, split_layer
from mlaquant.models.derived.family import Derived
from mlaquant.utils.errors import InputError, first_of

Weight = TensorRef | Packed


def module_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def gather_weights(
    tensors: Mapping[str, TensorRef],
    architecture: Architecture,
    declared: Callable[[str], Format | None] = lambda module: None,
) -> tuple[dict[str, Weight], list[TensorRef]]:
    """The weights by their common names, and the activation scales. Raises if the model is not whole."""
    weights: dict[str, Weight] = {}
    activation_scales = []
    modules: dict[str, dict[str, TensorRef]] = defaultdict(dict)
    for stored in tensors.values():
        for name, tensor in unstack(stored, architecture):
            module, _, part = name.rpartition(".")
            beside_qweight = part in BESIDE_QWEIGHT and f"{module_of(stored.name)}.qweight" in tensors
            if part in ACTIVATION_SCALES:
                activation_scales.append(tensor)
            elif not (part in PARTS or beside_qweight) or not module or is_table_part(name):
                if weights.setdefault(name, tensor) is not tensor:
                    raise InputError(f"{tensor.name} is stored twice, under two names.")
            elif modules[module].setdefault(part, tensor) is not tensor:
                raise InputError(f"{name} is stored twice: alone, and in a stack of experts or under another name.")
    special = by_heads(modules, size) if (size := architecture.key_head_size) else {}
    for module, parts in modules.items():
        if parts.keys() == {"scale"}:  # a parameter of that name, and no matrix's scale
            weights[f"{module}.scale"] = parts["scale"]
        else:
            weights[f"{module}.weight"] = special.get(module) or recognise(module, parts, declared(module))
    if isinstance(family := architecture.family, Derived):
        _check_derived(weights, architecture, family)
        tables_in(weights)
    else:
        _check_whole(weights, architecture)
    return weights, activation_scales


def _check_derived(weights: Mapping[str, Weight], architecture: Architecture, family: Derived) -> None:
    """Every tensor that transformers would load must be there. What it ignores is copied."""
    converted = {name for conversion in family.conversions.values() for name, _ in conversion.sources}
    for name, shape in family.tensors.items():
        if name not in weights:
            raise InputError(f"{name} is missing, and the config calls for it.")
        if weights[name].shape != shape and not (
            name in converted and split_layer(name)[0] is None
        ):  # it may be padded
            raise InputError(f"{name} has the shape {list(weights[name].shape)}, but the config says {list(shape)}.")
    experts = defaultdict[int | None, dict[str, Weight]](dict)
    for name, weight in weights.items():
        layer, local = split_layer(name)
        if layer is not None and layer >= architecture.layers + architecture.mtp_layers:
            raise InputError(
                f"{name} lies beyond the config's {architecture.layers} layers and {architecture.mtp_layers} MTP "
                "layers. Correct the count that is stale."
            )
        if name.endswith(".weight") and architecture.role(module_of(name)) is Role.EXPERT:
            experts[layer][module_of(local)] = weight
    for layer in family.moe_layers:
        _check_experts(layer_prefix(layer), experts[layer], None, architecture)


def _check_whole(weights: Mapping[str, Weight], architecture: Architecture) -> None:
    """Engines leave a missing expert uninitialised without a word, so look for every linear here."""
    family = architecture.family
    layers: dict[int, dict[str, Weight]] = defaultdict(dict)
    for name, weight in weights.items():
        layer, local = split_layer(name)
        if layer is not None and layer < architecture.layers and local.endswith(".weight"):
            layers[layer][module_of(local)] = weight
    if len(layers) < architecture.layers:
        layer = next(layer for layer in range(architecture.layers) if layer not in layers)
        raise InputError(f"{layer_prefix(layer)}* is missing; 'num_hidden_layers' is {architecture.layers}.")
    for module in (EMBEDDING, "model.norm"):
        if f"{module}.weight" not in weights:
            raise InputError(f"{module}.weight is missing.")
    if f"{HEAD}.weight" not in weights and not architecture.tied_head:
        raise InputError(
            f"It has no {HEAD}.weight, and 'tie_word_embeddings' is not true. A model that was saved as AutoModel, or "
            "as a classifier or reward model, has lost its head: save it as AutoModelForCausalLM. If the head is "
            "the embedding, set that key."
        )

    mixers = (Role.ATTENTION, Role.KV_B, Role.RECURRENT)
    # What one layer has of attention, every layer of its kind needs.
    attention = defaultdict[bool, set[str]](set)
    if not family.is_mla and not family.described:
        attention[False] = {module for module, linear in family.linears.items() if linear.role is Role.ATTENTION}
    for layer, held in layers.items():
        found = (module for module in family.linears if module in held and family.linears[module].role in mixers)
        attention[layer in architecture.recurrent_layers].update(found)
    for layer, held in layers.items():
        prefix = layer_prefix(layer)
        mlps = {family.linears[module].role for module in held if module in family.linears}
        mlps &= {Role.DENSE, Role.SHARED}
        needed = sorted(attention[layer in architecture.recurrent_layers])
        needed += [module for module, linear in family.linears.items() if linear.role in mlps]
        experts = [module for module in held if architecture.role(prefix + module) is Role.EXPERT]
        if experts or Role.DENSE not in mlps:
            needed.append(next((router for router in family.routers if router in held), family.routers[0]))
            _check_experts(prefix, {module: held[module] for module in experts}, held.get(needed[-1]), architecture)
        for module in needed:
            if module not in held:
                raise InputError(f"{prefix}{module}.weight is missing.")
            shape = held[module].shape
            fused = module in family.linears and family.linears[module].fused
            empty = 0 in shape and architecture.role(prefix + module) is not Role.SHARED
            if len(shape) != 2 or empty or (fused and shape[1] != architecture.hidden):
                raise InputError(
                    f"{prefix}{module}.weight has the shape {list(shape)}, which does not fit a linear "
                    f"layer of a model with 'hidden_size' {architecture.hidden}."
                )


def _check_experts(prefix: str, held: dict[str, Weight], router: Weight | None, architecture: Architecture) -> None:
    count, family = architecture.experts, architecture.family
    found = len({module.rpartition(".")[0] for module in held})
    if router and len(router.shape) == 2 and found and (router.shape[0], found) != (count, count):
        numbers = {int(module.rsplit(".", 2)[1]) for module in held}
        odd = numbers.symmetric_difference(range(min(count, found + 1)))
        raise InputError(
            f"{prefix}{family.experts} has {found} experts, its router {router.shape[0]} rows, and the config counts "
            f"{count} ('{architecture.expert_key}')"
            + (f": see {prefix}{family.experts}.{min(odd)}" if odd else "")
            + ". After pruning, all three must agree, in every layer, with the experts numbered from 0, and the "
            "keys for routing, such as 'n_group', must fit them."
        )
    for expert in range(count):
        for projection in family.expert_linears:
            module = f"{architecture.family.experts}.{expert}.{projection}"
            if module not in held:
                raise InputError(f"{prefix}{module}.weight is missing; the config has {count} experts.")
            shape, expected = held.pop(module).shape, architecture.expert_shape(projection)
            if shape != expected:
                raise InputError(
                    f"{prefix}{module}.weight has the shape {list(shape)}, but the config says {list(expected)}. "
                    + EXPERT_KEYS.format(family)
                )
    if held:
        raise InputError(f"{prefix}{first_of(held)} lies beyond the config's {count} experts.")
