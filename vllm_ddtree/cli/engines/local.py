"""A command's engine, whose output goes to a log file and whose errors are one line."""

import os
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from vllm_ddtree._harness.child import Child
from vllm_ddtree._harness.engine import ChildEngine
from vllm_ddtree._harness.errors import ChildError
from vllm_ddtree.cli.display import notice
from vllm_ddtree.cli.errors import CommandError

T = TypeVar("T")

_OUR_WARNING = re.compile(r"WARNING [^\]]*\] ((?:ddtree|The host platform) .*)")


class _Quiet(Child):
    def __init__(self, name: str, *args: Any) -> None:
        self.name = name
        handle, log = tempfile.mkstemp(prefix="vllm-ddtree-", suffix=".log")
        os.close(handle)
        self._log, self._keep_log = Path(log), False
        try:
            super().__init__(*args, log=log)
        except BaseException:
            self._log.unlink()
            raise

    def close(self, *args: Any) -> None:
        super().close(*args)
        if not self._keep_log:
            self._log.unlink(missing_ok=True)

    def _failure(self, error: ChildError) -> CommandError:
        if error.kind == CommandError.__name__:
            return CommandError(error.summary)
        self._keep_log = True
        failure = "failed" if self._is_ready else "did not start"
        return CommandError(f"the {self.name} engine {failure}: {error.summary} (log: {self._log})")


class Engine(_Quiet, ChildEngine):
    def __init__(self, name: str, arguments: Mapping[str, Any], unsaid: str | None = None) -> None:
        """Our warnings at start-up are passed on, but for one that holds the words `unsaid`."""
        self._unsaid = unsaid
        super().__init__(name, arguments)

    def wait(self) -> Self:
        if not self._is_ready:
            super().wait()
            for warning in _OUR_WARNING.findall(self._log.read_text(errors="replace")):
                if self._unsaid is None or self._unsaid not in warning:
                    notice(f"{self.name}: {warning}")
        return self


def in_quiet_child(name: str, function: Callable[..., T], *args: Any) -> T:
    """`function(None, *args)`, for work that needs vLLM and no engine."""
    with _Quiet(name) as child:
        return child.call(function, *args)
