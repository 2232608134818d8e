"""Kimi K3 in float64, a token at a time where it is recurrent, straight from the tensors' names on disk.

It shares no code with mlaquant or transformers. scripts/check_kimi_k3.py compares it with vLLM's own class.
"""

from types import SimpleNamespace

import torch
from torch.nn.functional import pad, silu


class KimiK3:
    device = "cpu"

    def __init__(self, config, tensors):
        self.config = SimpleNamespace(**config["text_config"])
        self.tensors = {key.removeprefix("language_model."): x.double() for key, x in tensors.items()}

    def __call__(self, ids, use_cache=False):
        running, saved = self.tensors["model.embed_tokens.weight"][ids], []
        for index in range(self.config.num_hidden_layers):
            layer = f"model.layers.{index}."
            x = self.norm(f"{layer}input_layernorm", self.mix(f"{layer}self_attention_res", [*saved, running]))
            if index % self.config.attn_res_block_size == 0:
                running, saved = 0, [*saved, running]
            recurrent = index + 1 in self.config.linear_attn_config["kda_layers"]
            running = running + (self.kda if recurrent else self.mla)(f"{layer}self_attn.", x)
            x = self.norm(f"{layer}post_attention_layernorm", self.mix(f"{layer}mlp_res", [*saved, running]))
            dense = index < self.config.first_k_dense_replace
            running = running + (self.mlp(f"{layer}mlp.", x) if dense else self.moe(f"{layer}block_sparse_moe.", x))
        last = self.norm("model.norm", self.mix("model.output_attn_res", [*saved, running]))
        return SimpleNamespace(logits=self.linear("lm_head", last))

    def requires_grad_(self):
        """Make each layer's gate and up matrices views of one stack, as transformers has them."""
        self.stacks = {}
        for index in range(self.config.first_k_dense_replace, self.config.num_hidden_layers):
            experts = f"model.layers.{index}.block_sparse_moe.experts"
            names = [f"{experts}.{e}.{x}.weight" for e in range(self.config.num_experts) for x in ("w1", "w3")]
            stack = torch.stack([self.tensors[name] for name in names]).unflatten(0, (-1, 2)).flatten(1, 2)
            self.stacks[f"{experts}.gate_up_proj"] = stack.requires_grad_()
            self.tensors.update(zip(names, stack.flatten(0, 1).chunk(len(names)), strict=True))
        return self

    def named_parameters(self):
        return self.stacks.items()

    def linear(self, name, x):
        return x @ self.tensors[f"{name}.weight"].T

    def norm(self, name, x):
        return (
            x / (x.square().mean(-1, keepdim=True) + self.config.rms_norm_eps).sqrt() * self.tensors[f"{name}.weight"]
        )

    def mix(self, name, states):
        scores = torch.stack([self.linear(f"{name}_proj", self.norm(f"{name}_norm", x)) for x in states])
        return (scores.softmax(0) * torch.stack(states)).sum(0)

    def situ(self, gate, up):
        a, b = self.config.activation_situ_beta, self.config.activation_situ_linear_beta
        return a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()

    def mlp(self, prefix, x, names=("gate_proj", "up_proj", "down_proj")):
        gate, up, down = (prefix + name for name in names)
        return self.linear(down, self.situ(self.linear(gate, x), self.linear(up, x)))

    def moe(self, prefix, x):
        scores = self.linear(f"{prefix}gate", x).sigmoid()
        chosen = (scores + self.tensors[f"{prefix}gate.e_score_correction_bias"]).topk(
            self.config.num_experts_per_token
        )
        weights = scores * torch.zeros_like(scores).scatter(-1, chosen.indices, 1)
        weights = weights / weights.sum(-1, keepdim=True) * self.config.routed_scaling_factor
        latent = self.linear(f"{prefix}routed_expert_down_proj", x)
        routed = sum(
            weights[..., expert, None] * self.mlp(f"{prefix}experts.{expert}.", latent, ("w1", "w3", "w2"))
            for expert in range(self.config.num_experts)
        )
        routed = self.linear(f"{prefix}routed_expert_up_proj", self.norm(f"{prefix}routed_expert_norm", routed))
        return routed + self.mlp(f"{prefix}shared_experts.", x)

    def mla(self, prefix, x):
        config, heads = self.config, (self.config.num_attention_heads, -1)
        q = self.linear(f"{prefix}q_b_proj", self.norm(f"{prefix}q_a_layernorm", self.linear(f"{prefix}q_a_proj", x)))
        latent, shared = self.linear(f"{prefix}kv_a_proj_with_mqa", x).tensor_split([config.kv_lora_rank], -1)
        both = self.linear(f"{prefix}kv_b_proj", self.norm(f"{prefix}kv_a_layernorm", latent)).unflatten(-1, heads)
        own, v = both.tensor_split([config.qk_nope_head_dim], -1)
        k = torch.cat([own, shared[:, :, None].expand(-1, -1, heads[0], -1)], -1)
        scores = torch.einsum("bthd,bshd->bhts", q.unflatten(-1, heads), k) / k.shape[-1] ** 0.5
        shares = (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)
        attended = torch.einsum("bhts,bshd->bthd", shares, v).flatten(2)
        return self.linear(f"{prefix}o_proj", attended * self.linear(f"{prefix}g_proj", x).sigmoid())

    def kda(self, prefix, x):
        sizes = self.config.linear_attn_config
        heads = sizes["num_heads"], sizes["head_dim"]

        def convolved(name):
            taps, raw = self.tensors[f"{prefix}{name}_conv1d.weight"][:, 0], self.linear(f"{prefix}{name}_proj", x)
            windows = pad(raw, (0, 0, taps.shape[1] - 1, 0)).unfold(1, taps.shape[1], 1)
            return silu((windows * taps).sum(-1)).unflatten(-1, heads)

        q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in map(convolved, "qk"))
        raw = self.linear(f"{prefix}f_b_proj", self.linear(f"{prefix}f_a_proj", x)) + self.tensors[f"{prefix}dt_bias"]
        rate = self.tensors[f"{prefix}A_log"].flatten()[: heads[0], None].exp()
        log_decay = sizes["gate_lower_bound"] * (rate * raw.unflatten(-1, heads)).sigmoid()
        read = delta_rule(q, k, convolved("v"), log_decay, self.linear(f"{prefix}b_proj", x).sigmoid())
        gated = self.norm(f"{prefix}o_norm", read).flatten(2) * self.linear(f"{prefix}g_proj", x).sigmoid()
        return self.linear(f"{prefix}o_proj", gated)


def delta_rule(q, k, v, log_decay, beta):
    """Each head's state [key, value] decays, moves its value at the token's key towards v, and is read at q."""
    state, read = 0 * k[:, 0, :, :, None] * v[:, 0, :, None], []
    for t in range(q.shape[1]):
        state = state * log_decay[:, t, :, :, None].exp()
        error = v[:, t, :, None] - k[:, t, :, None] @ state
        state = state + beta[:, t, :, None, None] * k[:, t, :, :, None] * error
        read.append((q[:, t, :, None] @ state)[:, :, 0])
    return torch.stack(read, 1) / q.shape[-1] ** 0.5
