"""Records what an engine's scorer is given: the drafter's edges and the target's predictions."""

from collections import defaultdict
from typing import Any

import torch

from vllm_ddtree._harness.engine import runner_of
from vllm_ddtree.cli.engines.driver import Session, render
from vllm_ddtree.cli.engines.workload import Workload
from vllm_ddtree.spec_decode.observe.shadow import shadow
from vllm_ddtree.tree import Edges


def record(llm: Any, workload: Workload) -> list[dict[str, Any]]:
    """For an engine's process, on a CPU. Each request's text, and its events in order."""
    runner, events = runner_of(llm), defaultdict(list)
    proposer, states = runner.speculator, runner.req_states
    write, recycle = proposer.write_trees, proposer.recycle

    def note(slot: int, **event: Any) -> None:
        event["length"] = int(states.total_len.gpu[slot])
        events[states.index_to_req_id[slot]].append(event)

    def note_edges(edges: Edges | None, slots: torch.Tensor) -> None:
        for req, slot in enumerate(slots.tolist()):
            lists = edges and [field[req, None].clone() for field in edges.tensors]
            note(slot, edges=edges and [*lists, edges.is_conditional])
        write(edges, slots)

    def note_predictions(step: Any) -> None:
        starts = step.cu_num_logits_np.tolist()
        for req, slot in enumerate(step.idx_mapping[: step.num_trees].tolist()):
            rows = slice(starts[req], starts[req + 1])
            tree = [field[slot].clone() for field in (step.tree.tokens, step.tree.parents)]
            note(slot, tree=tree, predictions=[f[rows].clone() for f in step.predictions.tensors])
        recycle(step)

    session = Session(llm, workload)
    with shadow(proposer, "write_trees", note_edges), shadow(proposer, "recycle", note_predictions):
        replies = session.finish().replies
    requests = zip(workload.requests(), replies, session.request_ids, strict=True)
    return [
        {
            "text": (prompt := render(llm, request)["prompt_token_ids"]) + reply.tokens,
            "prompt_length": len(prompt),
            "temperature": workload.temperature,
            "seed": request.seed,
            "events": events[name],
        }
        for request, reply, name in requests
    ]
