"""One view of a checkpoint's weights, whether experts are stacked and whether tensors are packed."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from mlaquant.checkpoint.by_heads import by_heads
from mlaquant.checkpoint.layouts import ACTIVATION_SCALES, PARTS, Packed, recognise
from mlaquant.checkpoint.tensors import Stored
from mlaquant.errors import InputError, first_of
from mlaquant.families import EMBEDDING, EXPERT_LINEARS, HEAD, Architecture, Role, layer_prefix, split_layer

Weight = Stored | Packed
STACKS = (("gate_proj", "up_proj"), ("down_proj",))
"""What each of the two 3-D tensors holds for one expert, in the order of its rows."""


def module_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def gather_weights(tensors: Mapping[str, Stored], architecture: Architecture) -> tuple[dict[str, Weight], list[Stored]]:
    """The weights by their common names, and the activation scales. Raises if the model is not whole."""
    weights: dict[str, Weight] = {}
    activation_scales = []
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for stored in tensors.values():
        for name, tensor in unstack(stored, architecture):
            module, _, part = name.rpartition(".")
            if part in ACTIVATION_SCALES:
                activation_scales.append(tensor)
            elif part not in PARTS or not module:
                if weights.setdefault(name, tensor) is not tensor:
                    raise InputError(f"{tensor.name} is stored twice, under two names.")
            elif modules[module].setdefault(part, tensor) is not tensor:
                raise InputError(f"{name} is stored twice: alone, and in a stack of experts or under another name.")
    special = by_heads(modules, size) if (size := architecture.key_head_size) else {}
    for module, parts in modules.items():
        if parts.keys() == {"scale"}:  # a parameter of that name, and no matrix's scale
            weights[f"{module}.scale"] = parts["scale"]
        else:
            weights[f"{module}.weight"] = special.get(module) or recognise(module, parts)
    _check_whole(weights, architecture)
    return weights, activation_scales


def unstack(tensor: Stored, architecture: Architecture) -> Iterator[tuple[str, Stored]]:
    """A tensor under its common name or, for a 3-D stack of experts, each matrix in it."""
    family = architecture.family
    common = family.naming.common(tensor.name)
    names = (f"{family.experts}.gate_up_proj", f"{family.experts}.down_proj", *(family.stacked or ()))
    stack = next((name for name in names if common.endswith(f".{name}")), None)
    if stack is None:
        yield common, tensor
        return
    projections = STACKS[names.index(stack) % 2]
    rows, columns = expert_shape(projections[0], architecture)
    expected = (architecture.experts, rows * len(projections), columns)
    if tensor.shape != expected:
        raise InputError(
            f"{tensor.name} has the shape {list(tensor.shape)}, but the config says {list(expected)} "
            "(experts, outputs, inputs)."
        )
    experts = common.removesuffix(stack) + family.experts
    for matrix in range(architecture.experts * len(projections)):
        expert, projection = divmod(matrix, len(projections))
        yield (
            f"{experts}.{expert}.{projections[projection]}.weight",
            tensor.rows(matrix * rows, (matrix + 1) * rows),
        )


def expert_shape(projection: str, architecture: Architecture) -> tuple[int, int]:
    width, hidden = architecture.expert_width, architecture.expert_inputs
    return (hidden, width) if projection == "down_proj" else (width, hidden)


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
    for module in (EMBEDDING, "model.norm", *([] if architecture.tied_head else [HEAD])):
        if f"{module}.weight" not in weights:
            raise InputError(f"{module}.weight is missing.")

    mixers = (Role.ATTENTION, Role.KV_B, Role.RECURRENT)
    # What one layer has of attention, every layer of its kind needs.
    attention = defaultdict[bool, set[str]](set)
    if not family.is_mla and family.engine_code != "unknown":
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
            _check_experts(prefix, {module: held[module] for module in experts}, architecture)
        for module in needed:
            if module not in held:
                raise InputError(f"{prefix}{module}.weight is missing.")
            shape = held[module].shape
            fused = module in family.linears and family.linears[module].fused
            if len(shape) != 2 or 0 in shape or (fused and shape[1] != architecture.hidden):
                raise InputError(
                    f"{prefix}{module}.weight has the shape {list(shape)}, which does not fit a linear "
                    f"layer of a model with 'hidden_size' {architecture.hidden}."
                )


def _check_experts(prefix: str, held: dict[str, Weight], architecture: Architecture) -> None:
    count = architecture.experts
    for expert in range(count):
        for projection in EXPERT_LINEARS:
            module = f"{architecture.family.experts}.{expert}.{projection}"
            if module not in held:
                raise InputError(f"{prefix}{module}.weight is missing; the config has {count} experts.")
            shape, expected = held.pop(module).shape, expert_shape(projection, architecture)
            if shape != expected:
                raise InputError(
                    f"{prefix}{module}.weight has the shape {list(shape)}, but the config says {list(expected)}."
                )
    if held:
        raise InputError(f"{prefix}{first_of(held)} lies beyond the config's {count} experts.")
