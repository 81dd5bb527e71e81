"""The deployments that are rehearsed, at their published widths. For use on the pretend GPU."""

import json
import math
import tempfile
from dataclasses import replace
from pathlib import Path

from tests.rehearsal.pretend.machine import GIB
from vllm_ddtree._harness.miniatures import kimi

RECIPES = Path(__file__).parents[2] / "examples" / "kimi-k2.6"
# Architecture and memory.
RTX_4090 = 89, int(23.5 * GIB)
H200 = 90, 139 * GIB
B300 = 103, 268 * GIB
RTX_PRO_6000 = 120, 94 * GIB
KIMI_CHIPS = {"h200": H200, "b300": B300, "rtx-pro-6000": RTX_PRO_6000, "two-nodes-ray": H200}

QWEN3_8B = {
    "architectures": ["Qwen3ForCausalLM"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000,
    "max_position_embeddings": 40960,
    "tie_word_embeddings": False,
}


def qwen(folder, layers=36, method="ddtree", budget=31, options=None, **arguments):
    """Engine arguments for Qwen3-8B and its drafter. Fewer layers cut the drafter's too."""
    from vllm import AsyncEngineArgs

    taps = [1, 9, 17, 25, 33] if layers == 36 else list(range(min(layers, 5)))
    drafter = {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 5 if layers == 36 else 1,
        "num_target_layers": layers,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 151669, "target_layer_ids": taps},
    }
    folder = Path(tempfile.mkdtemp(dir=folder))
    for name, changes in (("target", {"num_hidden_layers": layers}), ("drafter", drafter)):
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(QWEN3_8B | changes))
    spec = {"method": method, "model": str(folder / "drafter"), "num_speculative_tokens": budget}
    spec |= {"speculator_options": options} if options else {}
    return AsyncEngineArgs(
        str(folder / "target"), speculative_config=spec, skip_tokenizer_init=True, **arguments
    )


def qwen3_5(folder, budget=15, **arguments):
    """Qwen3.5-27B's first four layers, with z-lab's launch line and one layer of its drafter."""
    from vllm import AsyncEngineArgs

    from tests.families.attention_miniatures import write_qwen_processor

    sizes = {"vocab_size": 248320, "hidden_size": 5120, "intermediate_size": 17408}
    rope = {"mrope_interleaved": True, "mrope_section": [11, 11, 10], "rope_theta": 10000000}
    text = sizes | {
        "layer_types": ["linear_attention"] * 3 + ["full_attention"],
        "num_hidden_layers": 4,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "mamba_ssm_dtype": "float32",
        "max_position_embeddings": 262144,
        "rope_parameters": rope | {"rope_type": "default", "partial_rotary_factor": 0.25},
    }
    target = {"architectures": ["Qwen3_5ForConditionalGeneration"], "model_type": "qwen3_5"}
    vision = {"depth": 1, "out_hidden_size": 5120, "deepstack_visual_indexes": []}
    target |= {"dtype": "bfloat16", "text_config": text, "vision_config": vision}
    drafter = QWEN3_8B | sizes | {"rope_theta": 10000000, "max_position_embeddings": 262144}
    drafter |= {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": 1,
        "num_target_layers": 4,
        "block_size": 16,
        "dflash_config": {"mask_token_id": 248070, "target_layer_ids": [0, 1, 2]},
    }
    folder = Path(tempfile.mkdtemp(dir=folder))
    (folder / "target").mkdir()
    (folder / "drafter").mkdir()
    target |= write_qwen_processor(folder / "target", patch_size=16, longest_side=512)
    for name, config in (("target", target), ("drafter", drafter)):
        (folder / name / "config.json").write_text(json.dumps(config))
    spec = {"method": "ddtree", "model": str(folder / "drafter"), "num_speculative_tokens": budget}
    arguments |= {"attention_backend": "FLASH_ATTN", "max_num_batched_tokens": 32768}
    return AsyncEngineArgs(str(folder / "target"), speculative_config=spec, **arguments)


def kimi_recipe(folder, name, layers=None):
    """Engine arguments as vLLM's parser reads them from a recipe."""
    from vllm import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from tests.model_executor.test_recipes import command_line

    sizes = kimi.PUBLISHED
    if layers is not None:
        taps = tuple(range(min(layers, len(sizes.tapped_layers))))
        sizes = replace(sizes, layers=layers, tapped_layers=taps, vision=(*sizes.vision[:3], 1))
    folder = Path(tempfile.mkdtemp(dir=folder))
    pair = kimi.write_configs(folder, sizes)
    parser = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser())
    words = command_line(RECIPES / f"{name}.sh", folder)[2:]
    typed = parser.parse_known_args(words)[0]
    typed.model, typed.speculative_config["model"] = str(pair.target), str(pair.drafter)
    return AsyncEngineArgs.from_cli_args(typed)


def kimi_bytes_left_out(layers, num_ranks=8):
    """A rank's share of the weights that `kimi_recipe` leaves out."""

    def size(name, shape):
        if ".experts." in name:
            return math.prod(shape) * (1 / 2 + 2 / kimi.GROUP) / num_ranks
        is_whole = any(part in name for part in ("_a_proj", "mlp.gate.", "norm", "vision"))
        return 2 * math.prod(shape) / (1 if is_whole else num_ranks)

    def total(sizes):
        return sum(size(*t) for t in (*kimi.text_shapes(sizes), *kimi.vision_shapes(sizes)))

    vision = (*kimi.PUBLISHED.vision[:3], 1)
    return int(total(kimi.PUBLISHED) - total(replace(kimi.PUBLISHED, layers=layers, vision=vision)))


def configure(arguments):
    """The config of `vllm serve`, whose batch limits differ from those of `LLM`."""
    from vllm.usage.usage_lib import UsageContext

    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)
