import dataclasses

import pytest
import torch

from vllm_ddtree._harness.attention_cases import make_case
from vllm_ddtree.ops.attention import paged_attention


def every_other(tensor):
    return tensor.repeat_interleave(2, -1)[..., ::2]


def elsewhere(tensor):
    return tensor.to("meta")


def call(backend, name=None, spoil=None):
    case = make_case([(5, 33), (2, 1)], cache_dtype=torch.float8_e4m3fn, sinks=True)
    out, lse = case.outputs()
    arguments = {key: getattr(case, key) for key in ("query", "key_cache", "value_cache")}
    arguments |= {"out": out, "lse": lse, "batch": case.batch, "params": case.params}
    if name in arguments:
        arguments[name] = spoil(arguments[name])
    elif name:
        holder = "batch" if hasattr(case.batch, name) else "params"
        value = spoil(getattr(arguments[holder], name))
        arguments[holder] = dataclasses.replace(arguments[holder], **{name: value})
    paged_attention(**arguments, backend=backend)


@pytest.mark.parametrize(
    ("name", "spoil"),
    [
        ("query", torch.Tensor.double),
        ("query", lambda x: x.flatten(1)),
        ("query", lambda x: x[:, :3]),
        ("query", every_other),
        ("key_cache", lambda x: x.view(torch.uint8)),
        ("key_cache", lambda x: x[..., :32]),
        ("key_cache", lambda x: x[:, :, 0]),
        ("key_cache", elsewhere),
        ("value_cache", torch.Tensor.float),
        ("value_cache", lambda x: x[1:]),
        ("out", torch.Tensor.half),
        ("out", lambda x: x[1:]),
        ("out", every_other),
        ("lse", torch.Tensor.half),
        ("lse", lambda x: x.T),
        ("block_table", torch.Tensor.long),
        ("block_table", lambda x: x[:1]),
        ("block_table", every_other),
        ("query_start_loc", lambda x: x[:2]),
        ("query_start_loc", elsewhere),
        ("seq_lens", torch.Tensor.long),
        ("seq_lens", every_other),
        ("ancestors", lambda x: x[:, :1]),
        ("ancestors", lambda x: x[1:]),
        ("max_query_len", lambda x: 0),
        ("sliding_window", lambda x: 0),
        ("sinks", lambda x: x[1:]),
        ("k_scale", lambda x: x.repeat(2)),
        ("v_scale", elsewhere),
    ],
)
def test_a_bad_argument_is_named(name, spoil):
    call("torch")  # A good call's cached verdict must not cover for the bad one.
    for backend in ("triton", "cpp", "cuda"):
        with pytest.raises(ValueError, match=f"^{name} "):
            call(backend, name, spoil)


def test_the_cuda_op_refuses_host_tensors():
    with pytest.raises(ValueError, match="query is on cpu, where the cuda back end cannot run"):
        call("cuda")
