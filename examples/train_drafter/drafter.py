"""The DFlash drafter, in a form that drafts from many roots of one text at once."""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import nn

from examples.train_drafter.target import Target

Config = dict[str, Any]  # config.json, in the z-lab format


def make_config(target: Target, num_layers: int, block_size: int) -> Config:
    """A drafter with the target's attention shape, which taps a low, a middle and a high layer."""
    theirs = target.config
    depth, hidden = theirs.num_hidden_layers, theirs.hidden_size
    return {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",
        "dtype": "bfloat16",
        "block_size": block_size,
        "dflash_config": {
            "mask_token_id": _mask_token(target),
            "target_layer_ids": sorted({(depth - 1) * share // 100 for share in (25, 60, 94)}),
        },
        "num_target_layers": depth,
        "hidden_size": hidden,
        "intermediate_size": 64 * -(-hidden * 7 // 256),  # 1.75 times, in whole tiles
        "num_hidden_layers": num_layers,
        "hidden_act": "silu",
        "num_attention_heads": theirs.num_attention_heads,
        "num_key_value_heads": theirs.num_key_value_heads,
        "head_dim": getattr(theirs, "head_dim", None) or hidden // theirs.num_attention_heads,
        "attention_bias": False,
        "layer_types": ["full_attention"] * num_layers,
        "rms_norm_eps": theirs.rms_norm_eps,
        "max_position_embeddings": theirs.max_position_embeddings,
        "rope_theta": float(theirs.rope_parameters["rope_theta"]),
        "vocab_size": theirs.vocab_size,
        "bos_token_id": theirs.bos_token_id,
        "eos_token_id": theirs.eos_token_id,
        "tie_word_embeddings": False,
    }


def _mask_token(target: Target) -> int:
    """A token that answers are unlikely to hold: the last added one, else the last of all."""
    added = set(target.tokenizer.added_tokens_decoder) - set(target.tokenizer.all_special_ids)
    vocab_size = target.config.vocab_size
    return max((token for token in added if token < vocab_size), default=vocab_size - 1)


def _linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class _Norm(nn.Module):
    """RMS norm in fp32, whatever autocast made of its input."""

    def __init__(self, size: int, config: Config, gain: float = 1.0) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.full((size,), gain)), config["rms_norm_eps"]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, self.eps)


class _Attention(nn.Module):
    """A block sees all of itself, and the context before its root."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, self.size = config["hidden_size"], config["head_dim"]
        heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.theta = config["rope_theta"]
        self.q_proj = _linear(hidden, heads * self.size)
        self.k_proj = _linear(hidden, self.kv_heads * self.size)
        self.v_proj = _linear(hidden, self.kv_heads * self.size)
        self.o_proj = _linear(heads * self.size, hidden, std=0.005)
        self.q_norm, self.k_norm = _Norm(self.size, config, 1.5), _Norm(self.size, config, 1.5)

    def forward(
        self,
        x: torch.Tensor,  # [roots, block, hidden]
        context: torch.Tensor,  # [length, hidden]
        positions: torch.Tensor,  # [roots, block]
    ) -> torch.Tensor:
        (roots, block), length = positions.shape, len(context)
        past = torch.arange(length, device=x.device)
        query = self._rotate(self.q_norm(self._heads(self.q_proj(x))), positions) * self.size**-0.5
        query = query.view(roots, block, self.kv_heads, -1, self.size)
        own_key = self._rotate(self.k_norm(self._heads(self.k_proj(x))), positions)
        past_key = self._rotate(self.k_norm(self._heads(self.k_proj(context))), past)

        # r: root, i and j: rows of its block, t: context token, h: KV head, g: its query heads
        on_past = torch.einsum("rihgd,thd->hrigt", query, past_key)
        on_past = on_past.masked_fill((past >= positions[:, :1])[:, None, None], -torch.inf)
        on_own = torch.einsum("rihgd,rjhd->hrigj", query, own_key)
        on_past, on_own = torch.cat([on_past, on_own], -1).softmax(-1).split([length, block], -1)
        out = torch.einsum("hrigt,thd->rihgd", on_past, self._heads(self.v_proj(context)))
        out = out + torch.einsum("hrigj,rjhd->rihgd", on_own, self._heads(self.v_proj(x)))
        return self.o_proj(out.flatten(2))

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(-1, (-1, self.size))

    def _rotate(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        rates = self.theta ** (-torch.arange(0, self.size, 2, device=x.device) / self.size)
        angles = positions[..., None, None] * rates
        cos, sin = angles.cos(), angles.sin()
        low, high = x.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)


class _Mlp(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        hidden, inner = config["hidden_size"], config["intermediate_size"]
        self.gate_proj, self.up_proj = _linear(hidden, inner), _linear(hidden, inner)
        self.down_proj = _linear(inner, hidden, std=0.005)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class _Layer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.input_layernorm = _Norm(config["hidden_size"], config)
        self.self_attn = _Attention(config)
        self.post_attention_layernorm = _Norm(config["hidden_size"], config)
        self.mlp = _Mlp(config)

    def forward(
        self, x: torch.Tensor, context: torch.Tensor, positions: torch.Tensor
    ) -> torch.Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context, positions)
        return x + self.mlp(self.post_attention_layernorm(x))


class Drafter(nn.Module):
    """Parameters are named as in a checkpoint. The embedding and the head are the target's."""

    def __init__(self, config: Config, embedding: torch.Tensor) -> None:
        super().__init__()
        self.config, self.embedding = config, embedding.detach()
        self.depth: int = config["block_size"] - 1
        self.taps: list[int] = config["dflash_config"]["target_layer_ids"]
        hidden = config["hidden_size"]
        self.fc = _linear(len(self.taps) * hidden, hidden)
        self.hidden_norm, self.norm = _Norm(hidden, config), _Norm(hidden, config)
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config["num_hidden_layers"]))
        self.to(embedding.device)

    def forward(
        self,
        tokens: torch.Tensor,  # [length]
        features: torch.Tensor,  # [at least the last root's position, taps * hidden]
        roots: torch.Tensor,  # [roots] positions in `tokens`
    ) -> torch.Tensor:
        """[roots, depth, hidden]; entry d predicts the token at root + d + 1."""
        context = self.hidden_norm(self.fc(features))
        positions = roots[:, None] + torch.arange(self.depth + 1, device=roots.device)
        blocks = torch.full_like(positions, self.config["dflash_config"]["mask_token_id"])
        blocks[:, 0] = tokens[roots]
        x = self.embedding[blocks].float()
        for layer in self.layers:
            x = layer(x, context, positions)
        return self.norm(x[:, 1:])

    def save(self, folder: Path) -> None:
        weights = {name: value.cpu().bfloat16() for name, value in self.state_dict().items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        (folder / "config.json").write_text(json.dumps(self.config, indent=2) + "\n")

    @classmethod
    def load(cls, folder: Path, embedding: torch.Tensor) -> "Drafter":
        drafter = cls(json.loads((folder / "config.json").read_text()), embedding)
        drafter.load_state_dict(load_file(folder / "model.safetensors"))
        return drafter
