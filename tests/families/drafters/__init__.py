"""A miniature of each family of drafters, with its target: `DRAFTERS[name](folder)` is a `Pair`.

Only a few tokens are likely, so a draft is often right, and otherwise a runner-up is. Which of them
a drafter picks depends on all its inputs.
"""

from functools import partial

from tests.families.drafters import blocks, deepseek, hybrid, stepwise
from tests.families.drafters.pair import Pair

__all__ = ["DRAFTERS", "Pair"]

DRAFTERS = {
    "dflash2": blocks.dflash2,
    "dspine": blocks.dspine,
    "lilicorr": blocks.lilicorr,
    "dspark": blocks.dspark,
    "dspark-plain": partial(blocks.dspark, rank=0),
    "dspark-d2t": partial(blocks.dspark, reduced=True),
    "dspark-recurrent": blocks.dspark_recurrent,
    "xpress": blocks.xpress,
    "eagle": stepwise.eagle,
    "eagle3": stepwise.eagle3,
    "draft-model": stepwise.draft_model,
    "mtp": deepseek.mtp,
    "mtp-multi": partial(deepseek.mtp, num_modules=3),
    "qwen35-mtp": hybrid.mtp,
    "qwen35-dflash2": hybrid.dflash2,
    "kimi-eagle3": deepseek.kimi_eagle3,
    "kimi-dspark": deepseek.kimi_dspark,
}
