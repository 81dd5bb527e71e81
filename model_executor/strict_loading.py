"""Fail on a missing, extra or misshapen K2.6 tensor, by name.

vLLM tracks no missing tensor in a quantized model, and its sharding loaders crop or pad one of
the wrong shape. Either way the model would start, and answer wrongly.
"""

from collections.abc import Callable, Iterable, Iterator

import torch
from torch import nn
from vllm.config import ParallelConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight
from vllm.model_executor.models.utils import PPMissingLayer, StageMissingLayer
from vllm_ddtree.model_executor import checkpoint
from vllm_ddtree.model_executor.checkpoint import ADVICE, CheckpointError

logger = init_logger(f"vllm.{__name__}")

Weights = Iterable[tuple[str, torch.Tensor]]

_VISION = ("vision_tower", "mm_projector")


def load_strictly(
    model: nn.Module,
    weights: Weights,
    load: Callable[[Weights], set[str]],
    parallel_config: ParallelConfig,
) -> set[str]:
    """Pass `weights` to the wrapper's stock `load`, checking each on the way."""
    config = model.config.text_config
    if not checkpoint.has_known_layout(config):
        logger.warning_once(
            "This Kimi checkpoint is neither plain nor packed as the published one is, "
            "so its tensors get vLLM's own checks only."
        )
        return load(weights)

    shapes = checkpoint.outer_shapes(config)
    for index in range(config.num_hidden_layers):
        shapes.update(checkpoint.layer_shapes(config, index))
    # The tower's shapes are vLLM's to check, as the config does not spell them all out.
    towers = {name: getattr(model, name) for name in _VISION}
    towers = {name: t for name, t in towers.items() if not isinstance(t, StageMissingLayer)}
    vision = {f"{name}.{key}" for name, t in towers.items() for key, _ in t.named_parameters()}
    rename = model.hf_to_vllm_mapper.map_name
    seen: set[str] = set()
    loading: str | None = None

    def checked() -> Iterator[tuple[str, torch.Tensor]]:
        nonlocal loading
        for stored_name, tensor in weights:
            name = stored_name if stored_name in shapes else rename(stored_name)
            root = name.partition(".")[0]
            if name in shapes:
                _check_tensor(stored_name, tensor, shapes[name])
            elif not (
                name in vision
                or (root in _VISION and root not in towers)
                or name.endswith(".inv_freq")  # a rotary table, which is recomputed
            ):
                raise CheckpointError(
                    f"the checkpoint has a tensor {stored_name} that its config does not "
                    f"describe; {ADVICE}"
                )
            seen.add(name)
            loading = f"{stored_name} of shape {list(tensor.shape)}"
            yield stored_name, tensor
            loading = None

    try:
        loaded = load(checked())
    except (AssertionError, KeyError, RuntimeError, ValueError) as error:
        if loading is None or isinstance(error, torch.OutOfMemoryError):
            raise
        raise CheckpointError(f"cannot load the tensor {loading}: {error}") from error

    needed = (*_needed_here(model.language_model, parallel_config), *sorted(vision))
    checkpoint.check_complete("the checkpoint", needed, seen)
    return loaded


def _check_tensor(name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> None:
    checkpoint.check_shape(name, tensor.shape, shape)
    if name.endswith("_packed") and tensor.dtype != torch.int32:
        raise CheckpointError(f"the tensor {name} is {tensor.dtype}, not torch.int32; {ADVICE}")


def _needed_here(language_model: nn.Module, parallel_config: ParallelConfig) -> Iterator[str]:
    """The text tensors that this rank holds a part of. A loader may skip all others."""
    decoder = language_model.model
    for name, module in (
        (checkpoint.EMBEDDING, decoder.embed_tokens),
        (checkpoint.FINAL_NORM, decoder.norm),
        (checkpoint.HEAD, language_model.lm_head),
    ):
        if not isinstance(module, PPMissingLayer):
            yield name
    for index in range(decoder.start_layer, decoder.end_layer):
        experts = _experts_read(decoder.layers[index].mlp, parallel_config)
        names = checkpoint.layer_shapes(decoder.config, index)
        yield from (name for name in names if not should_skip_weight(name, experts))


def _experts_read(mlp: nn.Module, parallel_config: ParallelConfig) -> set[int] | None:
    """The experts whose weights the loader is sure to read, or None for all."""
    if not parallel_config.enable_ep_weight_filter or not hasattr(mlp, "experts"):
        return None
    if parallel_config.enable_eplb:
        return set()  # the balancer places them
    expert_map = mlp.experts.routed_experts.expert_map
    if expert_map is None:
        return None
    return {expert for expert, slot in enumerate(expert_map.tolist()) if slot >= 0}
