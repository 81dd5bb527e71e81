"""What a command says when it cannot go on."""

from vllm_ddtree._harness.errors import one_line

__all__ = ["CommandError", "one_line"]


class CommandError(Exception):
    """One line that names the cause and the fix."""
