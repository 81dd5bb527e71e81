"""A vLLM engine in a child process, so that closing it frees all that it held.

The child's output goes to a log file. While it waits for a call it uses no CPU.
"""

import inspect
import multiprocessing
import os
import re
import signal
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self, TypeVar

from vllm_ddtree.cli.display import notice
from vllm_ddtree.cli.errors import CommandError, one_line
from vllm_ddtree.cli.machine import on_host

T = TypeVar("T")

_OUR_WARNING = re.compile(r"WARNING [^\]]*\] ((?:ddtree|The host platform) .*)")
_SHUTDOWN_SECONDS = 30


def _context() -> Any:
    """Importing vLLM takes most of a start on the host. CUDA does not survive a fork."""
    if not on_host():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([f"{__package__}.preload"])
    return context


class Engine:
    """Starts `LLM(**arguments)` in the background. The first call waits for it."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        self.name = name
        handle, self._log = tempfile.mkstemp(prefix="vllm-ddtree-", suffix=".log")
        os.close(handle)
        self._keep_log = self._is_ready = False
        self._is_busy = True
        # Calls reach the scheduler and the workers directly, so the engine's core stays there.
        environment = {**os.environ, "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        self._pipe, theirs = multiprocessing.Pipe()
        self._process = _context().Process(
            target=_serve, args=(theirs, environment, self._log, dict(arguments))
        )
        try:
            self._process.start()
        except BaseException:
            os.unlink(self._log)
            raise
        finally:
            theirs.close()

    @property
    def pid(self) -> int:
        return self._process.pid

    def wait(self) -> Self:
        if not self._is_ready:
            self._receive("did not start")
            self._is_ready = True
            for warning in _OUR_WARNING.findall(Path(self._log).read_text(errors="replace")):
                notice(f"{self.name}: {warning}")
        return self

    def call(self, function: Callable[..., T], *args: Any) -> T:
        """`function(llm, *args)`, run in the engine's process."""
        self._send(function, args)
        return self._receive("failed")[1]

    def stream(self, function: Callable[..., Iterator[T]], *args: Any) -> Iterator[T]:
        """The same for a generator, which must be read to its end."""
        self._send(function, args)
        while (reply := self._receive("failed"))[0] == "item":
            yield reply[1]

    def _send(self, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.wait()
        self._is_busy = True
        with suppress(ConnectionError):  # reading the reply reports it
            self._pipe.send((function, args))

    def _receive(self, failure: str) -> tuple[str, Any]:
        try:
            kind, value = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join(_SHUTDOWN_SECONDS)
            code = self._process.exitcode
            hint = ", perhaps for lack of memory" if code == -signal.SIGKILL else ""
            kind, value = "crash", f"its process ended with code {code}{hint}"
        self._is_busy = kind == "item"
        if kind == "refusal":
            raise CommandError(value)
        if kind == "crash":
            self._keep_log = True
            raise CommandError(f"the {self.name} engine {failure}: {value} (log: {self._log})")
        return kind, value

    def close(self) -> None:
        self._pipe.close()
        if self._is_busy:
            self._process.terminate()
        self._process.join(_SHUTDOWN_SECONDS)
        self._process.kill()
        if not self._keep_log:
            Path(self._log).unlink(missing_ok=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _serve(
    pipe: Connection, environment: dict[str, str], log: str, arguments: dict[str, Any]
) -> None:
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    # The parent hears Ctrl-C too, and ends this process in a way that stops its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    try:
        from vllm import LLM

        llm = LLM(**arguments)
    except Exception as error:
        _report(pipe, error)
        return
    try:
        with suppress(EOFError, ConnectionError):
            pipe.send(("result", None))
            while True:
                _answer(pipe, llm, *pipe.recv())
    finally:
        # An orderly shutdown takes seconds, and only workers in other processes need it.
        if llm.llm_engine.vllm_config.parallel_config.distributed_executor_backend != "uni":
            llm.llm_engine.engine_core.shutdown()


def _answer(pipe: Connection, llm: Any, function: Callable[..., Any], args: Any) -> None:
    try:
        result = function(llm, *args)
        if inspect.isgenerator(result):
            for item in result:
                pipe.send(("item", item))
            result = None
        pipe.send(("result", result))
    except Exception as error:
        _report(pipe, error)


def _report(pipe: Connection, error: Exception) -> None:
    traceback.print_exc()
    sys.stdout.flush()
    pipe.send(("refusal" if isinstance(error, CommandError) else "crash", one_line(error)))
