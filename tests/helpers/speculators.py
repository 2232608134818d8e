"""Random drafts in the `speculators` format, and their logits by whole passes with explicit masks.

scripts/check_speculators.py holds the same drafts against that package's own modules.
"""

import copy
import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding, apply_rotary_pos_emb

from tests.helpers.toys import json_of, tensors_of

TOKENS = 3
_LAYER = {
    "model_type": "qwen3", "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-5, "max_position_embeddings": 512,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e3},
}  # fmt: skip
_SLIDING = {
    "num_hidden_layers": 2, "use_sliding_window": True, "sliding_window": 5,
    "layer_types": ["sliding_attention", "full_attention"],
}  # fmt: skip
_YARN = {"rope_type": "yarn", "rope_theta": 5e3, "factor": 16.0, "original_max_position_embeddings": 32}
_BIASED = {"model_type": "llama", "attention_bias": True, "mlp_bias": True, "rope_parameters": _YARN}
_EAGLE = {"norm_before_residual": False, "norm_before_fc": False, "fc_norm": False, "norm_output": False}
_BLOCK = {"block_size": 5, "mask_token_id": 300, "sample_from_anchor": False, "sliding_window_non_causal": False}
_SPARK = _BLOCK | {"markov_rank": 16, "markov_head_type": "vanilla", "sample_from_anchor": True}
_REDUCED = {"draft_vocab_size": 100}
DRAFTS = {
    "eagle3": (_EAGLE | _REDUCED | {"norm_before_residual": True}, {"model_type": "llama"}),
    "eagle3-deep": (_EAGLE | {"fc_norm": True, "norm_output": True}, _SLIDING),
    "eagle3-biased": (_EAGLE | {"norm_before_fc": True}, _BIASED),
    "dflash": (_BLOCK, {"num_hidden_layers": 2}),
    "dflash-sliding": (_BLOCK | _REDUCED, _SLIDING),
    "dflash-anchor": (_BLOCK | {"sample_from_anchor": True, "sliding_window_non_causal": True}, _SLIDING),
    "dspark": (_SPARK | _REDUCED, {}),
    "dspark-gated": (_SPARK | {"markov_head_type": "gated", "block_size": TOKENS}, {}),
    "dspark-rnn": (_SPARK | {"markov_head_type": "rnn", "sample_from_anchor": False}, {}),
}
"""The keys of each draft, and of its layers."""
KINDS = ["eagle3", "dflash", "dspark"]


def make_draft(folder, source, name, layer_ids=(0, 1, 2), **layer_keys):
    """Write a draft for a model, with the tensors that the package would save."""
    (keys, own), kind, target = DRAFTS[name], name.partition("-")[0], json_of(source / "config.json")
    target = target.get("text_config", target)
    sizes = _LAYER | {key: target[key] for key in ("vocab_size", "hidden_size")} | own | layer_keys
    config = {
        "speculators_model_type": kind,
        "transformer_layer_config": sizes,
        "draft_vocab_size": sizes["vocab_size"],
        "target_hidden_size": None if sizes["hidden_size"] == target["hidden_size"] else target["hidden_size"],
        "eagle_" * (kind == "eagle3") + "aux_hidden_state_layer_ids": list(layer_ids),
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": TOKENS}],
            "verifier": {"name_or_path": str(source), "architectures": target.get("architectures", [])},
        },
    } | keys
    generator, tensors = torch.Generator().manual_seed(len(name)), {}
    for key, shape in _shapes(config, len(layer_ids), target["hidden_size"]).items():
        values = torch.randn(shape, generator=generator)
        tensors[key] = (1 + values / 4 if "norm" in key else values * shape[-1] ** -0.5).bfloat16()
    if (count := config["draft_vocab_size"]) < sizes["vocab_size"]:
        kept = torch.randperm(sizes["vocab_size"], generator=generator)[:count].sort().values
        tensors["d2t"] = kept - torch.arange(count)
        tensors["t2d"] = torch.zeros(sizes["vocab_size"], dtype=torch.bool).index_fill_(0, kept, True)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _shapes(config, count, target):
    sizes, is_eagle = config["transformer_layer_config"], config["speculators_model_type"] == "eagle3"
    hidden, width, head, vocabulary = map(sizes.get, ("hidden_size", "intermediate_size", "head_dim", "vocab_size"))
    q, kv, outputs = (
        head * sizes["num_attention_heads"],
        head * sizes["num_key_value_heads"],
        config["draft_vocab_size"],
    )
    shapes = {"fc": (hidden, count * target), "norm": (hidden,), "layers.0." * is_eagle + "hidden_norm": (hidden,)}
    if is_eagle or hidden != target:
        shapes["embed_tokens"] = vocabulary, hidden
    if is_eagle or hidden != target or outputs < vocabulary:
        shapes["lm_head"] = outputs, hidden
    if config.get("norm_before_fc"):
        shapes["input_norm"] = (count * target,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{x}": (target,) for x in range(count)}
    for index in range(sizes["num_hidden_layers"]):
        inputs = 2 * hidden if is_eagle and not index else hidden
        own = {"q_proj": (q, inputs), "k_proj": (kv, inputs), "v_proj": (kv, inputs), "o_proj": (hidden, q)}
        own |= dict.fromkeys(("q_norm", "k_norm") * (sizes["model_type"] == "qwen3"), (head,))
        own = {f"self_attn.{key}": x for key, x in own.items()}
        own |= {"mlp.gate_proj": (width, hidden), "mlp.up_proj": (width, hidden), "mlp.down_proj": (hidden, width)}
        own |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))
        shapes |= {f"layers.{index}.{key}": x for key, x in own.items()}
    biased = [key for key in shapes if key.endswith("_proj") and sizes.get("attention_bias")]
    if rank := config.get("markov_rank"):
        own = {"markov_head.markov_w1": (vocabulary, rank), "markov_head.markov_w2": (outputs, rank)}
        own["confidence_head.proj"] = 1, hidden + rank
        if config["markov_head_type"] == "gated":
            own["markov_head.gate_proj"] = rank, hidden + rank
        if config["markov_head_type"] == "rnn":
            own["markov_head.joint_proj"] = 3 * rank, 2 * rank + hidden
        shapes, biased = shapes | own, biased + list(own)[2:]
    return {f"{key}.weight": x for key, x in shapes.items()} | {f"{key}.bias": shapes[key][:1] for key in biased}


def states_between_layers(model, tokens):
    """Each layer's input and the last one's output, in transformers' model. Several streams are averaged."""
    found, layers = [], model.model.layers

    def keep(states):
        states = (states[0] if isinstance(states, tuple) else states)[0]
        found.append(states.mean(1) if states.ndim == 3 else states)

    hooks = [layers[0].register_forward_pre_hook(lambda _, inputs: keep(inputs))]
    hooks += [layer.register_forward_hook(lambda _, __, output: keep(output)) for layer in layers]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return found


class PlainDraft:
    def __init__(self, folder, model):
        self.config, self.model = json_of(folder / "config.json"), model
        self.sizes = AutoConfig.for_model(**copy.deepcopy(self.config["transformer_layer_config"]))
        self.tensors = {"embed_tokens.weight": model.model.embed_tokens.weight, "lm_head.weight": model.lm_head.weight}
        self.tensors |= {key: x.float() if x.is_floating_point() else x for key, x in tensors_of(folder).items()}

    def target_ids(self, logits):
        return (
            self.tensors["t2d"].nonzero()[logits.argmax(1), 0] if "t2d" in self.tensors else logits.argmax(1)
        ).tolist()

    def logits(self, tokens, proposed):
        """Those of each proposed token, given the text and the proposed ones before it."""
        states, is_eagle = states_between_layers(self.model, tokens[:-1]), "norm_output" in self.config
        states = [states[x] for x in self.config["eagle_" * is_eagle + "aux_hidden_state_layer_ids"]]
        states = self._norm(torch.cat([self._norm(x, f"fc_norm.{i}") for i, x in enumerate(states)], 1), "input_norm")
        return (self._eagle if is_eagle else self._block)(self._linear(states, "fc"), tokens, proposed)

    def _eagle(self, states, tokens, proposed):
        found = []
        for step in range(len(proposed)):
            embedded, places = self._embed(tokens[1:] + proposed[:step]), torch.arange(len(states))
            normalized = self._norm(states, "layers.0.hidden_norm")
            hidden = normalized if self.config["norm_before_residual"] else states
            for index in range(self.sizes.num_hidden_layers):
                inputs = self._norm(hidden if index else embedded, f"layers.{index}.input_layernorm")
                inputs, mask = inputs if index else torch.cat([inputs, normalized], 1), places <= places[:, None]
                if window := self._window(index):
                    mask &= places > places[:, None].clamp_max(len(tokens) - 2) - window
                hidden = self._layer(index, hidden, inputs, mask)
            final = self._norm(hidden[-1:], "norm")
            found.append(self._linear(final, "lm_head"))
            states = torch.cat([states, final if self.config["norm_output"] else hidden[-1:]])
        return torch.cat(found)

    def _block(self, states, tokens, proposed):
        config, anchor = self.config, len(tokens) - 1
        hidden = self._embed([tokens[-1]] + [config["mask_token_id"]] * (config["block_size"] - 1))
        places = torch.arange(anchor + len(hidden))
        for index in range(self.sizes.num_hidden_layers):
            mask = torch.ones(len(hidden), len(places), dtype=torch.bool)
            if window := self._window(index):
                mask &= (places >= anchor - window) & (
                    (places <= places[anchor:, None]) | config["sliding_window_non_causal"]
                )
            inputs = [self._norm(states, "hidden_norm"), self._norm(hidden, f"layers.{index}.input_layernorm")]
            hidden = self._layer(index, hidden, torch.cat(inputs), mask)
        final, first = self._norm(hidden, "norm"), int(not config["sample_from_anchor"])
        logits, state = self._linear(final, "lm_head"), torch.zeros(config.get("markov_rank", 0))
        for place, token in enumerate([tokens[-1]] * (1 + first) + proposed[:-1] if len(state) else []):
            features = self.tensors["markov_head.markov_w1.weight"][token]
            if config["markov_head_type"] == "gated":
                features = (
                    features * self._linear(torch.cat([final[place], features]), "markov_head.gate_proj").sigmoid()
                )
            if config["markov_head_type"] == "rnn":
                a, b, c = self._linear(torch.cat([state, features, final[place]]), "markov_head.joint_proj").chunk(3)
                state, features = a.sigmoid() * state + (1 - a.sigmoid()) * b.tanh(), c.tanh()
            logits[place] += self._linear(features, "markov_head.markov_w2")
        return logits[first : first + len(proposed)]

    def _layer(self, index, hidden, inputs, mask):
        """`hidden` has the last of the tokens in `inputs`."""
        prefix = f"layers.{index}."
        q, k, v = (
            self._norm(
                self._linear(inputs, f"{prefix}self_attn.{x}_proj").unflatten(1, (-1, self.sizes.head_dim)),
                f"{prefix}self_attn.{x}_norm",
            ).transpose(0, 1)[None]
            for x in "qkv"
        )
        q, k = apply_rotary_pos_emb(q, k, *LlamaRotaryEmbedding(self.sizes)(q, torch.arange(len(inputs))[None]))
        attended = scaled_dot_product_attention(q[:, :, -len(hidden) :], k, v, mask, enable_gqa=True)
        hidden = hidden + self._linear(attended[0].transpose(0, 1).flatten(1), f"{prefix}self_attn.o_proj")
        inputs = self._norm(hidden, f"{prefix}post_attention_layernorm")
        inner = silu(self._linear(inputs, f"{prefix}mlp.gate_proj")) * self._linear(inputs, f"{prefix}mlp.up_proj")
        return hidden + self._linear(inner, f"{prefix}mlp.down_proj")

    def _window(self, index):
        kinds = getattr(self.sizes, "layer_types", None)
        return self.sizes.sliding_window if kinds and kinds[index] == "sliding_attention" else None

    def _embed(self, tokens):
        return self.tensors["embed_tokens.weight"][tokens]

    def _linear(self, inputs, name):
        return linear(inputs, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, inputs, name):
        """A norm that is not stored is left out."""
        weight = self.tensors.get(f"{name}.weight")
        return inputs if weight is None else rms_norm(inputs, weight.shape, weight, self.sizes.rms_norm_eps)


def proposals_of(session, prompts, answers):
    """Answer, and give each proposal's text, tokens and logits. No graph may be in use.

    A random draft is never right, so the model is handed the true answer instead, spoiled after 0 to 3 tokens.
    """
    proposer, found, chosen = session._proposer, [], []
    propose, choose = proposer.propose, proposer.speculator.choose

    def noting(texts, count):
        chosen.clear()
        proposed = propose(texts, count)
        logits = (chosen[0] if chosen[0].ndim == 3 else torch.stack(chosen, 1)).cpu()
        found.extend((list(x.tokens), y, z) for x, y, z in zip(texts, proposed, logits[: len(texts)], strict=True))
        coming = [answers[x.index][len(x.answer) :][:count] for x in texts]
        return [[x ^ (i == (len(found) + row) % 4) for i, x in enumerate(own)] for row, own in enumerate(coming)]

    proposer.propose, proposer.speculator.choose = noting, lambda logits: chosen.append(logits) or choose(logits)
    assert session.generate(prompts, len(answers[0])) == answers and 0 < session.draft_acceptance < 1
    return found
