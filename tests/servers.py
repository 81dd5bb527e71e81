"""Real `vllm serve` processes on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cloudpickle
import httpx
import openai

from tests import engines


def _flags(arguments):
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if value is True:
            yield f"--{flag}"
        elif value is False:
            yield f"--no-{flag}"
        elif value is not None:
            yield f"--{flag}"
            yield json.dumps(value) if isinstance(value, dict) else str(value)


def _run(argv, environment, log, before):
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if (before := cloudpickle.loads(before)) is not None:
        before()
    from vllm.entrypoints.cli.main import main

    sys.argv = argv
    main()


class Server:
    """Forked from a warm process, where `before` runs first, unless a `command` is given."""

    def __init__(
        self, model, speculative_config=None, *, command=None, before=None, env=None, **flags
    ):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        self.model, self.url = str(model), f"http://127.0.0.1:{port}"
        flags = (
            engines.DEFAULTS
            | {"disable_log_stats": None, "host": "127.0.0.1", "port": port}
            | flags
        )
        argv = [
            "vllm",
            "serve",
            self.model,
            *_flags(flags | {"speculative_config": speculative_config}),
        ]
        # Development mode adds the route through which tests read the trees.
        environment = {**os.environ, "VLLM_SERVER_DEV_MODE": "1", **(env or {})}
        self._log = tempfile.NamedTemporaryFile("r", suffix=".log")  # noqa: SIM115
        if command:
            argv[:1] = map(str, command)
            with open(self._log.name, "a") as log:
                process = subprocess.Popen(
                    argv, env=environment, stdout=log, stderr=log, start_new_session=True
                )
            self._is_alive = lambda: process.poll() is None
        else:
            # vLLM's command would spawn its engine, which costs the imports again.
            environment["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
            arguments = (argv, environment, self._log.name, cloudpickle.dumps(before))
            process = engines.warm_context().Process(target=_run, args=arguments)
            process.start()
            self._is_alive = process.is_alive
        self.pid = process.pid
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key="none", max_retries=0, http_client=self.http
        )
        try:
            self._wait_until_healthy()
        except BaseException:
            self.close()
            raise

    def _wait_until_healthy(self):
        deadline = time.monotonic() + 600
        while self._is_alive() and time.monotonic() < deadline:
            with contextlib.suppress(httpx.TransportError):
                if self.http.get("/health").is_success:
                    return
            time.sleep(0.25)
        raise engines.EngineError(self.log)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def take_steps(self):
        """The verify steps since the last call, of all requests. The first call starts tracing."""
        reply = self.http.post("/collective_rpc", json={"method": "ddtree_trace", "args": [True]})
        return [step for step in max(reply.json()["results"], key=len) if step["tokens"]]

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGTERM)
        deadline = time.monotonic() + 10
        while self._is_alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self.http.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
