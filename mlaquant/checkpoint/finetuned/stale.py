"""Mending what a training tool left stale, where that has one meaning, and refusing the rest by its cause."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from mlaquant.checkpoint.finetuned.pruning import drop_unpruned_drafts, follow_experts, follow_layers
from mlaquant.checkpoint.finetuned.renaming import follow_towers, rename
from mlaquant.checkpoint.finetuned.saved import Change, Saved
from mlaquant.checkpoint.tensor_io import TensorIO
from mlaquant.formats.layouts import ACTIVATION_SCALES, PARTS
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import EMBEDDING, HEAD, MTP_KEYS, Role, family_of, layer_prefix
from mlaquant.models.config import with_keys
from mlaquant.utils.engine_names import ENGINES, SERVING, TRANSFORMERS
from mlaquant.utils.errors import InputError, first_of

Layers = dict[int, dict[str, TensorRef]]
BITSANDBYTES = (".absmax", ".SCB")
_OF_A_DRAFT = ("eh_proj.", "enorm.", "hnorm.")
_SCALES = tuple(f".{part}" for part in (PARTS | ACTIVATION_SCALES) - {"weight"})


def as_released(config: dict[str, Any], tensors: Mapping[str, TensorRef], origin: str) -> Saved:
    """What `check` looks past too, since it would make sound tensors seem missing. No weight is read."""
    saved = Saved(config, dict(tensors), origin)
    follow_towers(saved)
    rename(saved, family_of(saved.config, origin))
    layers = saved.layers()
    follow_experts(saved, layers)
    follow_layers(saved, layers)
    drop_unpruned_drafts(saved)
    family = saved.architecture.family
    if keys := family.release_keys(saved.text):
        subject, found = first_of(f"'{key}'" for key in keys), "is not as in the release's config"
        saved.changes.append(Change(subject, found, "read from transformers' keys", family.quirks.need_release_keys))
        saved.config = with_keys(saved.config, keys)
    return saved


def follow_weights(saved: Saved) -> None:
    """The other keys, which `check` judges as they stand."""
    family, layers = saved.architecture.family, saved.layers()
    _tables(saved)
    _quantization(saved)
    _rope(saved)
    if family.built_in:
        _drafts(saved, layers)
        _dense_layers(saved, layers)
        _shared_experts(saved, layers)
    if not family.described and (name := family.engine_class(saved.text)):
        found = f"is {saved.text.get('architectures')!r:.60}, which the engines do not build"
        saved.changes.append(Change("'architectures'", found, f"read as {name}", SERVING))
        saved.config = saved.config | {"architectures": [name]}


def _tables(saved: Saved) -> None:
    """The embedding and the head."""
    architecture = saved.architecture
    naming, wanted = architecture.family.naming, [f"{module}.weight" for module in (EMBEDDING, HEAD)]
    names = list(map(naming.on_disk, wanted))
    embedding, head = (saved.tensors.get(x) or saved.tensors.get(y) for x, y in zip(names, wanted, strict=True))
    packed = f"{names[1]}_packed" in saved.tensors or f"{names[1].removesuffix('weight')}qweight" in saved.tensors
    if architecture.tied_head and embedding and head and not _same(embedding, head):
        saved.set("tie_word_embeddings", False, f"{head.name} differs from the embedding", ())
    elif architecture.tied_head and head and not embedding:  # safetensors keeps one name of a shared tensor
        embedding = saved.tensors[names[0]] = replace(head, name=names[0])
    elif architecture.tied_head and embedding and not architecture.family.ties_head and not (head or packed):
        saved.tensors[names[1]] = replace(embedding, name=names[1])
    if embedding and len(embedding.shape) == 2:
        if head and head.shape[:1] != embedding.shape[:1]:
            raise InputError(
                f"{head.name} has the shape {list(head.shape)}, and {embedding.name} {list(embedding.shape)}: only "
                "one of them was resized. Resize both, with resize_token_embeddings, and save the model again."
            )
        for key in ("dtype", "torch_dtype") if embedding.dtype == "BF16" else ():
            if saved.text.get(key) == "float32":  # for which SGLang computes in FP16
                saved.set(key, "bfloat16", "the weights are BF16", ())
        if type(pad := saved.text.get("pad_token_id")) is int and pad >= embedding.shape[0]:
            raise InputError(f"'pad_token_id' is {pad}, but the embedding has {embedding.shape[0]} rows. Correct it.")
        if "vocab_size" in saved.text:
            saved.set("vocab_size", embedding.shape[0], f"the embedding has {embedding.shape[0]} rows")


def _same(first: TensorRef, second: TensorRef) -> bool:
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    chunks = (TensorIO(torch.device("cpu")).chunks([tensor]) for tensor in (first, second))
    return all(map(torch.equal, *chunks))


def _quantization(saved: Saved) -> None:
    if packed := next((name for name in saved.tensors if name.endswith(BITSANDBYTES)), None):
        raise InputError(
            f"{packed} is bitsandbytes', as QLoRA leaves a model, and that format is not read. Load the base in BF16, "
            "merge the adapter into that, and save it."
        )
    keys = ("quantization_config", "compression_config")
    on_disk = (name for name in saved.tensors if not name.endswith("_hc.scale"))
    if any(map(saved.text.get, keys)) and not any(name.endswith(_SCALES) for name in on_disk):
        found = "is stale, since none of its tensors is quantized"
        saved.changes.append(Change("'quantization_config'", found, "it is replaced", ENGINES))
        saved.config = with_keys(saved.config, dict.fromkeys(keys))


def _rope(saved: Saved) -> None:
    """Model cards say to add `rope_scaling`, and transformers now saves the base under `rope_parameters`."""
    text = saved.text
    added, own = text.get("rope_scaling"), text.get("rope_parameters")
    if added and isinstance(added, dict) and isinstance(own, dict) and (base := own.get("rope_theta")):
        read = added.get("rope_theta", text.get("rope_theta", 10000))
        if read != base:
            raise InputError(
                f"'rope_scaling' replaces all of 'rope_parameters', so its 'rope_theta' of {base} would be lost. "
                "Move the keys of 'rope_scaling' into 'rope_parameters'."
            )


def _drafts(saved: Saved, layers: Layers) -> None:
    """transformers neither loads nor saves MTP layers, and keeps the key that counts them."""
    architecture = saved.architecture
    drafts = sorted(layer for layer, held in layers.items() if any(name.startswith(_OF_A_DRAFT) for name in held))
    decoders, count = sorted(layers.keys() - drafts), architecture.layers
    if decoders and (len(decoders) != count or decoders[-1] >= count):
        first = next(layer for layer in range(len(decoders) + 1) if layer not in decoders)
        gap = f" ({layer_prefix(first)}* is missing)" if first < count else ""
        mend = "number them from 0 without gaps, and " if first < len(decoders) else ""
        raise InputError(
            f"'num_hidden_layers' is {count}, but the weights have {len(decoders)} decoder layers{gap}. If layers "
            f"were pruned or added, {mend}set it to {len(decoders)}."
        )
    if drafts != list(range(count, count + len(drafts))):
        raise InputError(
            f"{layer_prefix(drafts[-1])}* is an MTP layer, which engines look for from {layer_prefix(count)}* on, "
            "after 'num_hidden_layers'. If layers were pruned, give it that number, or remove its tensors."
        )
    if drafts or not any(architecture.mtp_prefix(name) for name in saved.tensors if "mtp." in name):
        why = f"the weights have {len(drafts)} MTP layers"
        keys = [key for key in MTP_KEYS if saved.text.get(key)]
        if not drafts:
            why += ", so speculation will not work"
        elif not keys:
            keys = [MTP_KEYS[0]]
        for key in keys:
            saved.set(key, len(drafts), why, ())


def _dense_layers(saved: Saved, layers: Layers) -> None:
    """transformers follows a list where it has one, and the other engines a count. One of them must be right."""
    architecture, text = saved.architecture, saved.text
    count, listed = text.get("first_k_dense_replace"), text.get("mlp_layer_types")
    dense = ["mlp.gate.weight" not in layers[x] for x in range(architecture.layers) if x in layers]
    whole = dense == [any(name.startswith("mlp.up_proj.") for name in layers[x]) for x in range(len(dense))]
    if not architecture.family.has_dense_layers or not whole or (count is None and not listed):
        return
    if dense != sorted(dense, reverse=True) or text.get("moe_layer_freq", 1) != 1:
        return
    kinds, why = ["dense" if x else "sparse" for x in dense], f"the weights make it {sum(dense)}"
    if type(count) is int and min(count, len(dense)) == sum(dense):
        saved.set("mlp_layer_types", listed and kinds, why, (TRANSFORMERS,))
    elif listed == kinds:
        saved.set("first_k_dense_replace", sum(dense), why, SERVING)
    elif type(count) is int:
        layer = min(count, sum(dense))
        raise InputError(
            f"'first_k_dense_replace' is {count}, but {layer_prefix(layer)}mlp is {kinds[layer]} in the weights. "
            f"If layers were pruned or changed, set it to {sum(dense)}."
        )


def _shared_experts(saved: Saved, layers: Layers) -> None:
    """With none, transformers and vLLM still build the module, with matrices that hold nothing."""
    architecture, text = saved.architecture, saved.text
    family, hidden = architecture.family, architecture.hidden
    key = next((key for key in family.shared_count_keys if type(text.get(key)) is int), "")
    shared = [module for module, linear in family.linears.items() if linear.role is Role.SHARED]
    for layer, held in layers.items() if key and shared else ():
        gate = held.get(f"{shared[0]}.weight") or held.get(f"{shared[0]}.weight_packed")
        if gate and gate.shape[:1] != (text[key] * architecture.expert_width,):
            raise InputError(
                f"'{key}' is {text[key]}, but {gate.name} has the shape {list(gate.shape)}, and "
                f"'{family.expert_width_key}' is {architecture.expert_width}. Correct the key that is stale."
            )
        if not gate and not text[key] and (router := held.get("mlp.gate.weight")):
            for module, shape in zip(shared, ((0, hidden), (0, hidden), (hidden, 0)), strict=True):
                name = family.naming.on_disk(f"{layer_prefix(layer)}{module}.weight")
                saved.tensors[name] = replace(router, name=name, shape=shape)
