"""A DFlash drafter and the best-first tree, from their definitions, sharing nothing with vLLM."""

import heapq
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass
class Reference:
    target: torch.nn.Module  # from transformers
    weights: dict
    taps: tuple  # target layers whose outputs are read, counted from 0
    mask_token: int
    block_size: int
    rates: torch.Tensor  # of rotation, one for each rotated pair
    amplitude: float = 1.0
    interleaved: bool = False
    sample_from_anchor: bool = False

    def logprobs(self, text):
        """[depth, the target's vocabulary], for the tokens after `text`."""
        w, model = {name: value.float() for name, value in self.weights.items()}, self.target
        states = model(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states
        features = torch.cat([states[tap + 1][0] for tap in self.taps], 1)
        context = _norm(features @ w["fc.weight"].T, w["hidden_norm.weight"])
        x = model.get_input_embeddings().weight[
            [text[-1]] + [self.mask_token] * (self.block_size - 1)
        ]
        x = self._layer(x, context, lambda name: w[f"layers.0.{name}.weight"])
        x = _norm(x, w["norm.weight"])[0 if self.sample_from_anchor else 1 :]
        if "d2t" not in w:
            return model.lm_head(x).log_softmax(1)
        tokens = torch.arange(len(w["d2t"])) + self.weights["d2t"]
        logits = x.new_full((len(x), model.config.vocab_size), -torch.inf)
        return logits.index_copy(1, tokens, x @ w["lm_head.weight"].T).log_softmax(1)

    def _layer(self, x, context, weight):
        def heads(rows, name):
            rows = rows @ weight(f"self_attn.{name}_proj").T
            rows = rows.unflatten(1, (-1, len(weight("self_attn.q_norm")))).transpose(0, 1)
            if name == "v":
                return rows
            return self._rotate(_norm(rows, weight(f"self_attn.{name}_norm")))

        rows = torch.cat([context, _norm(x, weight("input_layernorm"))])
        query, key, value = (heads(rows, name) for name in "qkv")
        mixed = F.scaled_dot_product_attention(query[:, -len(x) :], key, value, enable_gqa=True)
        x = x + mixed.transpose(0, 1).flatten(1) @ weight("self_attn.o_proj").T
        y = _norm(x, weight("post_attention_layernorm"))
        y = F.silu(y @ weight("mlp.gate_proj").T) * (y @ weight("mlp.up_proj").T)
        return x + y @ weight("mlp.down_proj").T

    def _rotate(self, rows):
        pair = torch.arange(len(self.rates))
        a, b = (2 * pair, 2 * pair + 1) if self.interleaved else (pair, pair + len(pair))
        angles = torch.arange(rows.shape[1])[:, None] * self.rates
        turned = torch.complex(rows[..., a], rows[..., b]) * self.amplitude * (1j * angles).exp()
        rows[..., a], rows[..., b] = turned.real, turned.imag
        return rows


def _norm(x, weight):
    return F.rms_norm(x, weight.shape, weight, 1e-5)


def best_paths(logprobs, budget):
    scores, tokens = (values.tolist() for values in logprobs.topk(min(budget, logprobs.shape[1])))
    paths, frontier = [], [(0.0, ())]
    while frontier and len(paths) <= budget:
        cost, path = heapq.heappop(frontier)
        paths.append(path)
        if (depth := len(path)) < len(scores):
            for score, token in zip(scores[depth], tokens[depth], strict=True):
                heapq.heappush(frontier, (cost - score, (*path, token)))
    return set(paths)
