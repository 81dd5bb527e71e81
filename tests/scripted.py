"""Scripts for tests: a proposer that plants an answer on late branches, and a steered target."""

import json
from pathlib import Path
from unittest import mock

import torch


def write_script(path, texts, depth=5, decoy=101):
    """`texts` are whole token sequences, prompt and answer. Others get the drafter's own tree."""
    Path(path).write_text(json.dumps({"texts": texts, "depth": depth, "decoy": decoy}))


def planted_tree(continuation, budget, decoy):
    """Each right token is its parent's second child, and also hangs under its wrong sibling."""
    tokens, parents, parent = [], [], 0
    for token in continuation:
        wrong = len(tokens) + 1
        tokens += [decoy + (token == decoy), token, token]
        parents += [parent, wrong, parent]
        parent = len(tokens)
    missing = max(0, budget - len(tokens))
    return (tokens + [-1] * missing)[:budget], (parents + [0] * missing)[:budget]


def follow_script(path):
    """Run in an engine's process, before or after it starts. The script is read at every step."""
    from vllm_ddtree.spec_decode.propose.proposer import TreeProposer

    grow = TreeProposer._grow

    def plant(self, edges, idx_mapping):
        grow(self, edges, idx_mapping)
        script = json.loads(Path(path).read_text()) if Path(path).exists() else {"texts": []}
        for slot in idx_mapping.tolist():
            length = int(self.req_states.total_len.gpu[slot])
            seen = self.req_states.all_token_ids.gpu[slot, :length].tolist()
            for text in script["texts"]:
                if text[:length] == seen:
                    ahead = text[length : length + script["depth"]]
                    tokens, parents = planted_tree(ahead, self.budget, script["decoy"])
                    self.tree.tokens[slot] = torch.tensor(tokens)
                    self.tree.parents[slot] = torch.tensor(parents)
                    self.tree.origins[slot] = (torch.arange(self.budget) > 1).to(torch.int8)

    TreeProposer._grow = plant


def steer_target(path):
    """Make the target want the answer in the file at `path`: a token id, or null, a position.

    Run before an engine starts, with or without trees. A mask still overrules the wish.
    """
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    sample = GPUModelRunner.sample

    def sample_steered(self, hidden_states, batch, grammar_output):
        wanted = json.loads(Path(path).read_text()) if Path(path).exists() else []
        logits = self.model_state.compute_sample_logits(hidden_states[batch.logits_indices])
        prompt_lens = self.req_states.prompt_len.gpu[batch.expanded_idx_mapping]
        indices = batch.positions[batch.logits_indices] + 1 - prompt_lens
        for row, index in enumerate(indices.tolist()):
            if 0 <= index < len(wanted) and wanted[index] is not None:
                logits[row, wanted[index]] += 80
        with mock.patch.object(self.model_state, "compute_sample_logits", lambda _: logits):
            return sample(self, hidden_states, batch, grammar_output)

    GPUModelRunner.sample = sample_steered
