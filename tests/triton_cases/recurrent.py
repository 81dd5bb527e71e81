import torch

from vllm_ddtree._harness.recurrent_cases import PUBLISHED, RecurrentCase, bushy


def _launch(name):
    for trees in ([bushy(16)], [bushy(2), bushy(31), []]):
        case = RecurrentCase(PUBLISHED[name], trees, dtype=torch.bfloat16)
        case.verify("triton")
        case.commit("triton")
        yield


def launch_gated_delta_net():
    return _launch("Qwen3.5-27B")


launch_gated_delta_net.allowed_spill = {120: 16}


def launch_mamba2():
    return _launch("Nemotron-H-8B")


def launch_kda():
    return _launch("Kimi Linear")


def launch_short_convolution():
    return _launch("LFM3")
