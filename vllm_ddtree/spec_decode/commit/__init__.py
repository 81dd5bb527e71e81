"""Makes a verified tree look like an accepted chain, in each kind of state that a step writes."""

from abc import ABC, abstractmethod

from vllm_ddtree.spec_decode.step import TreeStep


class State(ABC):
    @abstractmethod
    def commit(self, step: TreeStep) -> None:
        """Keep the path of `step.accepted`, without waiting for the device."""

    def follow_caches(self) -> None:  # noqa: B027
        """vLLM has bound the layers' caches anew. This may wait for the device."""
