"""vLLM's entry points. Every vLLM process runs these, so they import nothing heavy."""

import os

PLATFORM_VARIABLE = "VLLM_DDTREE_PLATFORM"


def host_platform() -> str | None:
    """Name the host platform if the user asked for it."""
    choice = os.environ.get(PLATFORM_VARIABLE, "").strip().lower()
    if not choice:
        return None
    if choice != "cpu":
        raise ValueError(
            f"{PLATFORM_VARIABLE} is {choice!r}; set it to 'cpu' to run on the host platform, "
            "or unset it to run on a GPU"
        )
    return "vllm_ddtree.host.platform.HostPlatform"


def register() -> None:
    """Register the `ddtree` method."""
    from vllm import __version__, envs
    from vllm.logger import init_logger

    if not __version__.startswith("0.35."):
        # The method extends private parts of vLLM, which another release may have changed.
        init_logger(f"vllm.{__name__}").warning(
            "The ddtree method is not available in vLLM %s; install 'vllm>=0.35,<0.36'.",
            __version__,
        )
        return

    from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method

    from vllm_ddtree.model_executor import register_models

    host_platform()  # vLLM only logs a platform plugin's error
    envs.environment_variables[PLATFORM_VARIABLE] = lambda: os.environ.get(PLATFORM_VARIABLE)
    register_speculative_method("ddtree", "vllm_ddtree.spec_decode.startup.method.TreeMethod")
    register_models()
