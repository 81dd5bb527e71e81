"""The one wrap of vLLM's config finalisation, which puts our worker and scheduler in place.

vLLM has no hook through which a speculative method sees the platform's worker or picks the
scheduler. The wrap is installed when `ddtree` is first configured, and passes other configs by.
"""

import copy
from functools import cache, wraps
from typing import TYPE_CHECKING

from vllm.utils.import_utils import resolve_obj_by_qualname

from vllm_ddtree.config import METHOD
from vllm_ddtree.ops.backend import check_request
from vllm_ddtree.spec_decode.startup import graphs, support

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_HERE = "vllm_ddtree.spec_decode"
_STOCK_WORKERS = ("vllm.v1.worker.gpu_worker.Worker", "vllm_ddtree.host.worker.HostWorker")
_STANDS_FOR = "ddtree_stands_for"


def for_drafter(config: "VllmConfig") -> "VllmConfig":
    """The engine's config, with the drafter's own method and its depth as the length.

    vLLM's loaders finalise copies of it, which share the engine's graph sizes and limits. Those
    must come out as they did for the trees.
    """
    install()  # a spawned worker has configured nothing
    spec, config = config.speculative_config, copy.copy(config)
    config.speculative_config = spec.speculator_config.spec_config
    vars(config.speculative_config)[_STANDS_FOR] = spec
    return config


@cache
def install() -> None:
    from vllm.config import VllmConfig
    from vllm.platforms import current_platform

    finalize = VllmConfig.__post_init__

    @wraps(finalize)
    def finalize_for_trees(config: "VllmConfig") -> None:
        spec = config.speculative_config
        if (of_trees := getattr(spec, _STANDS_FOR, None)) is not None:
            config.speculative_config = of_trees
            finalize(config)
            config.speculative_config = spec
            return
        if spec is None or spec.custom_method != METHOD or config.model_config is None:
            finalize(config)
            return
        support.check_watermark(config)
        spec.speculator_options = support.degrade(config).model_dump()
        graphs.widen_capture_sizes(config)
        finalize(config)
        support.check_engine(config)
        check_request(spec.speculator_config.options.kernels, current_platform.device_type)
        _choose_worker(config)
        _choose_scheduler(config)
        _add_metrics()

    VllmConfig.__post_init__ = finalize_for_trees


def _add_metrics() -> None:
    from vllm.v1.metrics.loggers import PrometheusStatLogger

    from vllm_ddtree.spec_decode.observe.metrics import TreeProm

    PrometheusStatLogger._spec_decoding_cls = TreeProm


def _choose_worker(config: "VllmConfig") -> None:
    parallel, ours = config.parallel_config, f"{_HERE}.worker.TreeWorker"
    if parallel.worker_cls in _STOCK_WORKERS:
        parallel.worker_cls = ours
    elif parallel.worker_cls != ours:
        _require_subclass(parallel.worker_cls, ours, "worker_cls")


def _choose_scheduler(config: "VllmConfig") -> None:
    scheduler = config.scheduler_config
    plain, overlapped = f"{_HERE}.scheduler.TreeScheduler", f"{_HERE}.scheduler.AsyncTreeScheduler"
    if scheduler.scheduler_cls is None:
        scheduler.scheduler_cls = overlapped if scheduler.async_scheduling else plain
    elif scheduler.scheduler_cls not in (plain, overlapped):
        _require_subclass(scheduler.scheduler_cls, plain, "scheduler_cls")


def _require_subclass(chosen: str | type, base: str, setting: str) -> None:
    chosen_cls = resolve_obj_by_qualname(chosen) if isinstance(chosen, str) else chosen
    if not issubclass(chosen_cls, resolve_obj_by_qualname(base)):
        raise support.refuse(
            f"{setting}={chosen!r}", "it would treat a tree as a chain", f"subclass {base}"
        )
