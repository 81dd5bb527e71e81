"""Collectives over gloo, with what data-parallel experts need."""

from typing import Any

import torch
from vllm.distributed.device_communicators.all2all import AgRsAll2AllManager
from vllm.distributed.device_communicators.base_device_communicator import DeviceCommunicatorBase


class HostCommunicator(DeviceCommunicatorBase):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.use_all2all:
            self.all2all_manager = AgRsAll2AllManager(self.cpu_group)

    def all_reduce(self, input_: torch.Tensor) -> torch.Tensor:
        # vLLM declares this op to leave its input alone.
        return super().all_reduce(input_.clone(memory_format=torch.contiguous_format))

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> torch.Tensor:
        return super().all_gather(input_.contiguous(), dim)

    def all_gatherv(
        self,
        input_: torch.Tensor | list[torch.Tensor],
        dim: int = 0,
        sizes: list[int] | None = None,
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, list):
            return [self.all_gatherv(tensor, dim, sizes) for tensor in input_]
        if sizes is None:
            return self.all_gather(input_, dim)
        # gloo gathers equal shares only.
        share = input_.movedim(dim, 0)
        padded = share.new_zeros(1, max(sizes), *share.shape[1:])
        padded[0, : len(share)] = share
        shares = zip(self.all_gather(padded, 0), sizes, strict=True)
        return torch.cat([share[:size] for share, size in shares]).movedim(0, dim)

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = self.all_reduce(input_)
        shares = total.split(sizes, dim) if sizes else total.chunk(self.world_size, dim)
        return shares[self.rank_in_group].contiguous()

    def dispatch_router_logits(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.all2all_manager.dispatch_router_logits(*args, **kwargs)

    def dispatch(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self.all2all_manager.dispatch(*args, **kwargs)

    def combine(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return self.all2all_manager.combine(*args, **kwargs)
