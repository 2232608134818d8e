"""Tensors under a wrapper's names or transformers', brought to those of the release."""

import re
from collections import defaultdict
from dataclasses import replace

from mlaquant.checkpoint.finetuned.adapters import ADAPTER_TENSOR, HOW_TO_MERGE
from mlaquant.checkpoint.finetuned.saved import Change, Saved
from mlaquant.formats.tensors import TensorRef
from mlaquant.models import EMBEDDING, HEAD, Family, family_of
from mlaquant.utils.engine_names import ENGINES, SERVING
from mlaquant.utils.errors import InputError, first_of

_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_forward_module|_(fsdp|checkpoint|offload)_wrapped_module)\.")
_BESIDE = re.compile(r"(model\.)?(v_head|value_head|vision_tower|mm_projector|visual)\.")
_TOWER = re.compile(r"(?<![^.])(vision_tower|mm_projector|visual)\.")
_OF_THE_WRAPPER = ("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "transformers_version")


def follow_towers(saved: Saved) -> None:
    """The language model of a multimodal family, saved under the whole model's config."""
    kind = family_of(config := saved.config, saved.origin).text_model
    if kind and not any(map(_TOWER.search, saved.tensors)):
        if "vision_config" in config:
            found = "describes a vision tower, but the weights have none"
            saved.changes.append(Change("'vision_config'", found, "read as a text-only model", ENGINES))
        text, nested = saved.text, config.get("text_config") or config
        kept = {*nested, *_OF_THE_WRAPPER, "quantization_config", "tie_word_embeddings"} - {"auto_map", "vision_config"}
        saved.config = {key: x for key, x in text.items() if key in kept} | {"model_type": kind}
        saved.config["architectures"] = [family_of(saved.config, saved.origin).classes[0]]


def rename(saved: Saved, family: Family) -> None:
    if inside := list(filter(ADAPTER_TENSOR.search, saved.tensors)):
        raise InputError(f"{first_of(inside)} is part of a PEFT adapter that is not merged. {HOW_TO_MERGE}")
    if split := [name for name in saved.tensors if name.startswith("model.vision_tower.layers.") and family.text_model]:
        raise InputError(
            f"{first_of(split)} is as save_pretrained(save_original_format=False) writes it, with other matrices "
            "than the engines' tower has. Load the model, and save it again without that argument."
        )

    bare = {name: _WRAPPERS.sub("", name) if "module." in name or "_mod." in name else name for name in saved.tensors}
    prefix, lacking = _prefix({x for x in bare.values() if "layers." not in x}, family)
    bare = {name: x.removeprefix(prefix) for name, x in bare.items()}
    bare = {name: x if x.startswith(HEAD) else lacking + x for name, x in bare.items()}
    tensors, dropped, renamed = dict[str, TensorRef](), [], defaultdict[bool, list[str]](list)
    for old, tensor in saved.tensors.items():
        name = family.respelled(bare[old])
        beside = _BESIDE.match(name) or name.endswith("._extra_state")
        if beside and not name.startswith(family.towers) and not family.described:
            dropped.append(old)
            continue
        pieces = _pieces(tensor if name == tensor.name else replace(tensor, name=name), family)
        if pieces[0].name != old:
            renamed[bare[old] != old].append(old)
        for piece in pieces:
            if tensors.setdefault(piece.name, piece) is not piece:
                raise InputError(f"{piece.name} is stored twice, once as {old}. Remove the copy that is stale.")
    saved.tensors = tensors
    unread = bool(family.naming.local) or any(".model.blocks." in name for name in renamed[False])
    for names, found, result, fails_in in (
        (renamed[True], "has a wrapper's name", "read under the model's own", ENGINES),
        (renamed[False], "is not named as in the release", "read under that name", SERVING if unread else ()),
        (dropped, "is no part of the language model", "left out", ()),
    ):
        saved.changes += [Change(first_of(names), found, result, fails_in, "tensor-names")] if names else []


def _prefix(outer: set[str], family: Family) -> tuple[str, str]:
    """What stands before the model's own names, and what they lack if the decoder was saved by itself."""
    for module in (EMBEDDING, HEAD):

        def fits(name: str, wanted: str = f"{module}.weight") -> bool:
            return family.naming.common(family.respelled(name)) == wanted

        if any(map(fits, outer)):
            break
        if any(fits(f"model.{name}") for name in outer):
            return "", "model."
        cuts = ([dot.end() for dot in re.finditer(r"\.", name) if fits(name[dot.end() :])] for name in sorted(outer))
        if prefixes := [name[: ends[0]] for name, ends in zip(sorted(outer), cuts, strict=True) if ends]:
            if len(prefixes) > 1:
                raise InputError(f"It holds several models, under {' and '.join(prefixes)} Save one by itself.")
            return prefixes[0], ""
    return "", ""


def _pieces(tensor: TensorRef, family: Family) -> list[TensorRef]:
    """The release's tensors for one that transformers has joined."""
    for joined, names in family.joined.items():
        if tensor.name.endswith(f".{joined}") and tensor.shape and tensor.shape[0] % len(names) == 0:
            shape, size = (tensor.shape[0] // len(names), *tensor.shape[1:]), tensor.nbytes // len(names)
            start = tensor.name.removesuffix(joined)
            return [
                replace(tensor, name=start + name, shape=shape, offset=tensor.offset + index * size)
                for index, name in enumerate(names)
            ]
    return [tensor]
