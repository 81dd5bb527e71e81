"""Finds the drafter, and has vLLM configure it under its own method, as a chain."""

import copy
from typing import Any, get_args

from vllm.config.speculative import MTPModelTypes, SpeculativeConfig
from vllm.logger import init_logger
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.worker.gpu.spec_decode.mtp.config import MTPSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.speculator_config import get_method_config_class

from vllm_ddtree.config import TreeOptions
from vllm_ddtree.spec_decode.startup.families import choose_depth

logger = init_logger(f"vllm.{__name__}")

# The fields of a speculative config that only some of vLLM's methods take.
STOCK_OPTIONS = (
    "dspark_draft_topk",
    "draft_lm_head_quantization",
    "index_share_for_mtp_iteration",
    "xpress_topc",
)


def as_chain(spec: SpeculativeConfig, method: str | None, depth: int) -> SpeculativeConfig:
    """vLLM's drafters, and their models, take `num_speculative_tokens` for their depth."""
    chain = copy.copy(spec)
    chain.method, chain.num_speculative_tokens = method, depth
    chain.custom_method = chain.speculator_options = None
    chain.num_speculative_tokens_per_batch_size = None
    return chain


def find_in_target(spec: SpeculativeConfig, options: TreeOptions) -> str | None:
    """For a config that names no `model`. Sets its method, if it takes an MTP head."""
    is_auto = options.drafter == "auto"
    if is_auto and (subfolder := spec.get_subfolder_checkpoint("dflash", required=False)):
        logger.info_once("ddtree drafts with the target's dflash subfolder.")
        return subfolder
    if options.drafter != "none" and _has_mtp_head(spec):
        logger.info_once("ddtree drafts with the target's MTP head.")
        spec.method = "mtp"
        return MTPSpeculatorConfig.default_model(spec)
    if options.drafter == "mtp":
        raise ValueError(
            "speculator_options.drafter is 'mtp', but the target has no MTP head; leave it out, "
            'or add "model": "FOLDER_OR_HUB_NAME" to the speculative config'
        )
    if is_auto:
        logger.info_once(
            "ddtree has no drafter, as the target has no dflash subfolder or MTP head. Its trees "
            'come from each request\'s own text; a drafter, named as "model", would add to them.'
        )
    return None


def check_none(spec: SpeculativeConfig, options: TreeOptions) -> None:
    """Refuse what makes no sense without a drafter."""
    needless = {name: getattr(spec, name) for name in ("model", *STOCK_OPTIONS)}
    for name, value in (needless | {"draft_depth": options.draft_depth}).items():
        if value is not None:
            raise ValueError(
                f"{name} is {value!r}, but no drafter is used; remove it, or else give "
                '"model" and leave speculator_options.drafter out'
            )
    if not options.context_lookup:
        raise ValueError(
            "speculator_options.context_lookup is false and there is no drafter, so nothing could "
            'be drafted; turn it on, or add "model": "FOLDER_OR_HUB_NAME" to the speculative config'
        )


def _has_mtp_head(spec: SpeculativeConfig) -> bool:
    if MTPSpeculatorConfig.transformers_backend_hf_overrides(spec) is not None:
        return True
    head = SpeculativeConfig.hf_config_override(copy.deepcopy(spec.target_model_config.hf_config))
    return head.model_type in get_args(MTPModelTypes) and bool(getattr(head, "n_predict", 0))


def configure_chain(spec: SpeculativeConfig, options: TreeOptions) -> SpeculativeConfig:
    """`spec` as stock vLLM would have set it up for this drafter, at its depth."""
    stored = get_hf_file_to_dict("config.json", spec.model, spec.revision) or {}
    is_mtp = spec.method == "mtp" or options.drafter == "mtp"
    chain = _configured(spec, "mtp" if is_mtp else _named_method(stored))
    if chain.method == "draft_model" and (method := _unnamed_method(chain)):
        chain = _configured(spec, method)
    chain.num_speculative_tokens = choose_depth(
        chain, stored, options.draft_depth, spec.num_speculative_tokens
    )
    stock = type(chain.speculator_config)
    for name in STOCK_OPTIONS:
        if getattr(spec, name) is not None and name not in stock.supported_options:
            raise ValueError(f"{name} is not an option of the drafter {spec.model}; remove it")
    try:
        stock.resolve_num_speculative_tokens(chain)
    except ValueError as error:
        raise ValueError(
            f"speculator_options.draft_depth is {options.draft_depth}, which vLLM refuses as this "
            f"drafter's length ({error}); change it or leave it out"
        ) from None
    stock.apply_options(chain)
    return chain


def _configured(spec: SpeculativeConfig, method: str | None) -> SpeculativeConfig:
    """With no method, vLLM goes by the drafter's class, and then by its name."""
    chain = as_chain(spec, method, 1)
    get_method_config_class(chain).configure(chain)
    return chain


def _named_method(stored: dict[str, Any]) -> str | None:
    """vLLM tells an EAGLE by its folder's name alone, as its own users name the method."""
    names = [stored.get("speculators_model_type") or "", *(stored.get("architectures") or ())]
    if any("eagle3" in name.lower() for name in names):
        return "eagle3"
    return "eagle" if any(name.lower().startswith("eagle") for name in names) else None


def _unnamed_method(chain: SpeculativeConfig) -> str | None:
    """For a drafter whose architecture is that of a whole language model."""
    drafter, target = chain.draft_model_config, chain.target_model_config
    config = drafter.hf_config
    if getattr(config, "dflash_config", None) is not None:
        return "dflash"
    if getattr(config, "draft_vocab_size", None) is not None:
        return "eagle3"
    tensors = get_safetensors_params_metadata(drafter.model, revision=drafter.revision)
    if not tensors:
        is_one_layer = drafter.get_total_num_hidden_layers() == 1
        return "eagle" if is_one_layer and config.hidden_size == target.get_hidden_size() else None
    if fc := tensors.get("fc.weight") or tensors.get("model.fc.weight"):
        # EAGLE projects an embedding and a hidden state, and EAGLE-3 three taps.
        return "eagle" if fc["shape"][1] == 2 * config.hidden_size else "eagle3"
    return None
