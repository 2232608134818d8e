"""The tensors that the config calls for against those on disk: presence, shapes and types."""

from collections.abc import Iterator

from mlaquant.engines.check.modules import GLOBAL_SCALES, INPUT_SCALES, REQUANTIZE, Model, Module
from mlaquant.engines.support import support_for
from mlaquant.formats.tensors import FLOATS, TensorRef
from mlaquant.models import HEAD, Architecture, Role, layer_prefix, split_layer
from mlaquant.models.derived.family import Derived
from mlaquant.models.shapes import Shapes, layer_modules, mtp_modules, outer_modules
from mlaquant.utils.engine_names import KTRANSFORMERS, SERVERS, SERVING, VLLM
from mlaquant.utils.faults import Fault

_RESTORE = "restore it from the source, or correct the config"
_UNSET = "the parameter stays uninitialised; for a quantized model, vLLM and SGLang say nothing"
_BIAS = "e_score_correction_bias"
# Tensors that some checkpoints of these families have, and that the engines load or skip.
_OPTIONAL = ("self_attn.indexer.", "self_attn.rotary_emb", "embed_tokens", "shared_head.head")


def structure_faults(model: Model, architecture: Architecture) -> Iterator[Fault]:
    held: dict[int | None, dict[str, Module]] = {}
    for name, module in model.modules.items():
        in_tree = architecture.family.mtp_names and architecture.mtp_prefix(f"{name}.weight")  # of unknown modules
        layer, local = (None, name) if in_tree else split_layer(name)
        held.setdefault(layer, {})[local] = module
    if isinstance(architecture.family, Derived):
        yield from _derived(model, architecture, architecture.family, held)
        return
    outer = held.pop(None, {})
    yield from _compare("", outer_modules(architecture), outer)
    if architecture.tied_head and not architecture.family.ties_head and HEAD not in outer:
        effect = "not every engine's class for this family ties it, and one that does not leaves it uninitialised"
        yield Fault("head-tied", f"{HEAD}.weight", effect, "store a copy of the embedding", SERVERS, False, "absent")
    loose_drafts = [name for name in outer if architecture.mtp_prefix(f"{name}.weight")]
    if not architecture.family.described:
        yield from _unexpected({name: x for name, x in outer.items() if name != HEAD and name not in loose_drafts})
    for tower in architecture.family.towers if model.has_tower else ():
        if not any(name.startswith(f"{tower}.") for name in outer):
            yield Fault("tensor-missing", f"{tower}.*", _UNSET, _RESTORE)

    total = architecture.layers + architecture.mtp_layers
    if total > len(held) + 1000:  # not worth a walk, which an absurd count would make endless
        detail = f"the config has {total} layers, and the tensors {len(held)}"
        yield Fault("tensor-missing", "num_hidden_layers", _UNSET, _RESTORE, detail=detail)
        return
    for layer in range(total):
        prefix = layer_prefix(layer)
        if layer in held:
            yield from _layer(model, architecture, layer, held.pop(layer))
        elif layer < architecture.layers:
            yield Fault("tensor-missing", f"{prefix}*", _UNSET, _RESTORE)
        elif not loose_drafts:
            effect = "the config declares an MTP layer: the model runs, but speculating with it fails"
            fix = "restore the layer from the source, or set 'num_nextn_predict_layers' to 0"
            yield Fault("mtp-missing", f"{prefix}*", effect, fix, SERVERS, blocks=False)
    for layer in sorted(x for x in held if x is not None):
        effect = "vLLM stops at tensors of a layer that the config does not have"
        fix = "count the layer in 'num_nextn_predict_layers' or 'num_hidden_layers', or drop its tensors"
        yield Fault("mtp-undeclared", f"{layer_prefix(layer)}*", effect, fix, (VLLM,))


def _derived(
    model: Model, architecture: Architecture, family: Derived, held: dict[int | None, dict[str, Module]]
) -> Iterator[Fault]:
    """Against the tensors that transformers would load. It ignores others, such as those of MTP layers."""
    for name, shape in family.tensors.items():
        owner, _, part = name.rpartition(".")
        module = model.modules.get(owner or name)
        if not module or not (module.has_weight if part == "weight" else part in module.parts):
            yield Fault("tensor-missing", name, _UNSET, _RESTORE)
        elif part == "weight" and name not in family.conversions:
            yield from _shape(module, shape)
        elif part != "weight" and module.parts[part].shape != shape:
            detail = f"{list(module.parts[part].shape)}, but the config says {list(shape)}"
            yield Fault("tensor-shape", name, "the load stops", "make the config agree", detail=detail)
    for layer in sorted(family.moe_layers):
        if layer_prefix(layer) not in model.unread_experts:
            yield from _experts(layer_prefix(layer), held.get(layer, {}), architecture, model.partial)


def _layer(model: Model, architecture: Architecture, layer: int, held: dict[str, Module]) -> Iterator[Fault]:
    prefix, family = layer_prefix(layer), architecture.family
    roles, unread = {module.role for module in held.values()}, prefix in model.unread_experts
    has_experts, routed = Role.EXPERT in roles or unread, architecture.is_moe(layer)
    if routed is None:
        routed = has_experts or Role.DENSE not in roles
    elif routed != has_experts and has_experts != (Role.DENSE in roles):
        detail = f"the config makes it {'a MoE' if routed else 'a dense'} layer, but its tensors are not"
        fix = "correct 'first_k_dense_replace', 'moe_layer_freq' or 'mlp_only_layers'"
        yield Fault("layer-kind", f"{prefix}mlp", "the layer is built as the other kind", fix, SERVING, detail=detail)
        routed = has_experts

    shapes = {} if family.described else layer_modules(architecture, layer, routed)
    if layer >= architecture.layers:
        shapes |= mtp_modules(architecture)
    if routed:
        router = next((name for name in family.routers if name in held), family.routers[0])
        shapes[router] = (architecture.experts, architecture.hidden)
        if router in held and held[router].weight and layer >= architecture.config.number("num_hash_layers"):
            yield from _router_bias(model, architecture, held[router])
        if not unread:
            yield from _experts(prefix, held, architecture, model.partial)
    yield from _compare(prefix, shapes, held)
    for tensor in () if family.described else family.layer_parameters(architecture, layer):
        owner, _, part = tensor.rpartition(".")
        if not (module := model.modules.get(prefix + owner)) or part not in module.parts:
            yield Fault("tensor-missing", prefix + tensor, _UNSET, _RESTORE)
    if not unread and not family.described:
        yield from _unexpected({name: x for name, x in held.items() if not name.startswith(_OPTIONAL)})


def _experts(prefix: str, held: dict[str, Module], architecture: Architecture, partial: bool) -> Iterator[Fault]:
    """Takes the experts out of `held`."""
    count, experts = architecture.experts, architecture.family.experts
    fix = "restore it from the source; check a split's folder with its manifest beside it"
    effect = "the expert stays uninitialised, no engine says so, and only the tokens routed to it go wrong"
    for projection in architecture.family.expert_linears:
        shape = architecture.expert_shape(projection)
        for expert in range(min(count, len(held) + 4096)):  # bounded, whatever the config claims
            module = held.pop(local := f"{experts}.{expert}.{projection}", None)
            if module and module.has_weight:
                yield from _shape(module, shape)
            elif not partial:
                yield Fault("expert-missing", f"{prefix}{local}.weight", effect, fix)
    for local in [local for local, module in held.items() if module.role is Role.EXPERT]:
        effect = "the config has fewer experts: this one is never routed to, or stops the load"
        yield Fault("tensor-unexpected", held.pop(local).name, effect, "correct the expert count")


def _compare(prefix: str, shapes: Shapes, held: dict[str, Module]) -> Iterator[Fault]:
    """Takes the expected modules out of `held`."""
    for local, shape in shapes.items():
        module = held.pop(local, None)
        if module and module.has_weight:
            yield from _shape(module, shape)
        else:
            yield Fault("tensor-missing", f"{prefix}{local}.weight", _UNSET, _RESTORE)


def _shape(module: Module, expected: tuple[int, ...]) -> Iterator[Fault]:
    if module.weight is None or (shape := module.weight.shape) == expected:
        return
    if len(shape) != len(expected) or any(size and size != found for size, found in zip(expected, shape, strict=True)):
        detail = f"{list(shape)}, but the config says [{', '.join(str(size or 'any') for size in expected)}]"
        effect = "the load stops, or takes only a part of the tensor"
        yield Fault("tensor-shape", f"{module.name}.weight", effect, "make the config agree", detail=detail)


def _router_bias(model: Model, architecture: Architecture, router: Module) -> Iterator[Fault]:
    if architecture.family.described:
        return
    if (bias := router.parts.get(_BIAS)) is None:
        usual = "noaux_tc" if architecture.family.routing["scoring_func"] == "sigmoid" else None
        if model.config.get("topk_method", usual) == "noaux_tc":
            yield Fault("tensor-missing", f"{router.name}.{_BIAS}", _UNSET, _RESTORE)
    elif bias.shape != (architecture.experts,):
        detail = f"{list(bias.shape)}, but the config says [{architecture.experts}]"
        yield Fault("tensor-shape", bias.name, "the load stops", "make the config agree", detail=detail)
    elif bias.dtype != "F32" and architecture.family.fp32_router_bias:
        effect = "if the source had it in F32, rounding has changed which experts are chosen"
        yield Fault("tensor-dtype", bias.name, effect, "copy it from the source", blocks=False, detail=bias.dtype)


def _unexpected(left: dict[str, Module]) -> Iterator[Fault]:
    for module in left.values():
        if module.role in (Role.FIXED, Role.RECURRENT, Role.VISION):
            continue
        if not module.name.endswith("_norm") and not all(part.endswith("_scale") for part in module.parts):
            effect = "the config calls for no such module: engines skip it, or stop at its name"
            yield Fault("tensor-unexpected", module.name, effect, "drop it, or correct the config", blocks=False)


def type_faults(model: Model) -> Iterator[Fault]:
    """The types that no family decides."""
    for module in model.modules.values():
        if isinstance(weight := module.weight, TensorRef):
            if weight.dtype not in (*FLOATS, "F64"):
                effect = "with no scale beside them, the stored numbers are cast and used as weights"
                yield Fault("tensor-dtype", weight.name, effect, REQUANTIZE, detail=weight.dtype)
        elif weight:
            for tensor in (module.parts[part] for part in (*GLOBAL_SCALES, *INPUT_SCALES) if part in module.parts):
                if tensor.dtype not in FLOATS or tensor.numel != 1:
                    detail = f"{tensor.dtype} {list(tensor.shape)}"
                    effect, fix = "engines expect one floating-point number", "store one F32 number"
                    yield Fault("tensor-dtype", tensor.name, effect, fix, detail=detail)
            assumed = support_for(weight.format).kt_scale_dtype
            usual = weight.scales.dtype == assumed and not weight.has_zero_points
            if assumed and module.role is Role.EXPERT and not usual:
                effect = f"it takes {weight.format.title} scales for {assumed}, whatever their type, "
                effect += "and reads no zero points"
                detail, fix = f"{weight.scales.dtype}, {module.storage}", "quantize with --recipe ktransformers"
                yield Fault("tensor-dtype", weight.scales.name, effect, fix, (KTRANSFORMERS,), detail=detail)
