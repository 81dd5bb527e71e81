"""Imported once by the process that the tests' children are forked from, after the package's own
preload. Nothing here starts a thread."""

import gc

import torch
import vllm.model_executor.models.transformers  # noqa: F401
from vllm.model_executor.models import registry

from vllm_ddtree.spec_decode.verify.sampling.picker import Picker
from vllm_ddtree.tree import accept

# On an empty cache vLLM would import itself afresh to inspect each model class.
registry._run_in_subprocess = lambda inspect: inspect()


def pick_both_ways(picker, logits, step, along_path=Picker.along_path):
    """Only a CPU samples along the path alone. So here a step samples at every node too, as on a
    GPU, and the two walks must emit the same tokens."""
    on_cpu, on_gpu = along_path(picker, logits.clone(), step), picker.at_every_node(logits, step)
    batch = step.idx_mapping, step.starts, step.cu_num_logits, step.num_tokens
    walks = [accept(step.tree, picks, *batch, backend="cpp").tokens for picks in (on_cpu, on_gpu)]
    assert torch.equal(*walks), "a CPU and a GPU would emit different tokens"
    return on_gpu


Picker.along_path = pick_both_ways
gc.freeze()
