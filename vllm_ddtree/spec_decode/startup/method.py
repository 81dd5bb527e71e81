"""The `ddtree` method as vLLM's configuration sees it. Loaded in every process, so kept light."""

from typing import TYPE_CHECKING, Any

from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

from vllm_ddtree.config import DEFAULT_BUDGET, TreeOptions, check_budget, parse_options
from vllm_ddtree.spec_decode.startup import engine_config, files, pairing, support

if TYPE_CHECKING:
    from vllm.config import SpeculativeConfig


class TreeMethod(DFlashSpeculatorConfig):
    """vLLM rebuilds this on every access, so its only state is the speculative config."""

    speculator_class = "vllm_ddtree.spec_decode.propose.dflash.DFlashProposer"
    supported_options = frozenset({"speculator_options"})
    supports_watermarking = False

    @classmethod
    def default_model(cls, spec: "SpeculativeConfig") -> str | None:
        if drafter := spec.get_subfolder_checkpoint("dflash", required=False):
            return drafter
        raise ValueError(
            'the ddtree method needs a DFlash drafter; add "model": "FOLDER_OR_HUB_NAME" to the '
            "speculative config"
        )

    @classmethod
    def configure(cls, spec: "SpeculativeConfig") -> None:
        # Typing mistakes are reported before anything is downloaded.
        spec.num_speculative_tokens = spec.num_speculative_tokens or DEFAULT_BUDGET
        check_budget(spec.num_speculative_tokens)
        parse_options(spec.speculator_options, spec.num_speculative_tokens)
        files.check_config(spec.model)
        engine_config.install()
        super().configure(spec)

    @classmethod
    def adapt_draft_model_config(cls, spec: "SpeculativeConfig") -> None:
        drafter = spec.draft_model_config
        has_dflash_config = getattr(drafter.hf_config, "dflash_config", None) is not None
        if drafter.speculator_config_class is None and not has_dflash_config:
            raise ValueError(
                f"{drafter.model} is not a DFlash drafter: its config.json describes a "
                f"{drafter.architecture}, with no dflash_config; pick the target's DFlash drafter"
            )
        super().adapt_draft_model_config(spec)

    @classmethod
    def resolve_num_speculative_tokens(cls, spec: "SpeculativeConfig") -> None:
        """Any budget fits any drafter."""

    @classmethod
    def apply_options(cls, spec: "SpeculativeConfig") -> None:
        support.check_drafting(spec)
        spec.draft_model_config.hf_config.block_size = _read_block_size(spec)
        pairing.check_pair(spec)
        options = parse_options(spec.speculator_options, spec.num_speculative_tokens)
        spec.speculator_options = options.model_dump()

    @property
    def options(self) -> TreeOptions:
        return TreeOptions.model_construct(**self.spec_config.speculator_options)

    @property
    def num_query_tokens(self) -> int:
        # The block is bidirectional, so drafting less than all of it would change every score.
        return self.spec_config.draft_model_config.hf_config.block_size

    @property
    def depth(self) -> int:
        """The longest path that the drafter gives."""
        return self.num_query_tokens - (0 if self.sample_from_anchor else 1)

    @property
    def max_num_new_slots_for_drafting(self) -> int:
        return max(0, self.depth - self.num_speculative_tokens)

    @property
    def prefer_dense_token_history(self) -> bool:
        return self.options.context_lookup

    def hash_factors(self) -> list[Any]:
        return [self.num_speculative_tokens, self.num_query_tokens, self.options.model_dump()]


def _read_block_size(spec: "SpeculativeConfig") -> int:
    drafter = spec.draft_model_config
    nested = getattr(drafter.hf_config, "dflash_config", None) or {}
    block_size = nested.get("block_size") or getattr(drafter.hf_config, "block_size", None)
    if block_size is None:
        # vLLM drops this field when it converts a config in the speculators format.
        stored = get_hf_file_to_dict("config.json", drafter.model, drafter.revision) or {}
        block_size = stored.get("block_size")
    if not isinstance(block_size, int) or block_size < 2:
        raise ValueError(
            f"the config.json of the drafter {drafter.model} has block_size {block_size!r}; "
            "set it to the block that the drafter was trained with, which is at least 2"
        )
    return block_size
