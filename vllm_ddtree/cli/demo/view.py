"""What the demo shows."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from rich.console import Console
from rich.rule import Rule
from rich.text import Text
from rich.tree import Tree

from vllm_ddtree.cli import display
from vllm_ddtree.cli.demo.driver import BONUS, Flip, Step
from vllm_ddtree.cli.engines.workload import Run

# Each origin's style, name and meaning.
_ORIGINS = {
    "spine": (
        "green",
        "spine",
        "the drafter's first choices: the chain that it gives in stock vLLM",
    ),
    "side": ("bold magenta", "side branch", "its other guesses, which only a tree holds"),
    "lookup": (
        "bold cyan",
        "lookup",
        "a guess from the text, or from an earlier step's rejected nodes",
    ),
    BONUS: ("default", "bonus", "the target's own next token, one a step"),
}
_BAR_WIDTH = 20


def _heading(console: Console, title: str) -> None:
    console.print()
    console.print(Rule(Text(title, style="bold"), align="left", style="dim"))


def show_answer(
    console: Console, prompt: str, family: str | None, steps: Iterable[Step]
) -> list[Step]:
    seen: list[Step] = []
    for step in steps:
        if not seen:
            _heading(console, "Prompt")
            console.print(prompt)
            _heading(console, f"Answer (drafter: {family or 'none'})")
        seen.append(step)
        pieces = [(text, _ORIGINS[origin][0]) for text, origin in step.pieces]
        console.print(Text.assemble(*pieces), end="", soft_wrap=True)
    console.print("\n")
    counts = Counter(origin for step in seen for _, origin in step.pieces)
    for origin, (style, name, meaning) in _ORIGINS.items():
        if family is None and not counts[origin]:
            continue
        parts = (f"  ■ {name:<12}", style), f"{counts[origin]:>4} tokens  ", (meaning, "dim")
        console.print(Text.assemble(*parts))
    return seen


def show_tree(console: Console, steps: Sequence[Step]) -> None:
    """Draws a step that a chain would have ended early, if there is one."""

    def interest(number: int) -> tuple[int, ...]:
        step = steps[number]
        kinds = {step.origins[node - 1] for node in step.path}
        is_whole = len(step.pieces) == len(step.path) + 1
        leaves = len(step.parents) - len(set(step.parents))
        return is_whole, "side" in kinds, min(len(step.path), 4), len(kinds), leaves

    drafted = [number for number, step in enumerate(steps) if step.labels]
    if not drafted:
        return
    number = max(drafted, key=interest)
    step = steps[number]
    _heading(console, f"The tree of step {number + 1}")
    console.print(
        f"One pass of the target checked these {len(step.labels)} guesses and gave "
        f"{len(step.pieces)} tokens. ✓ marks the accepted path.\n"
    )
    root = Text.assemble((repr(step.root), "bold"), ("  the last token so far", "dim"))
    nodes = [Tree(root, guide_style="dim")]
    described = zip(step.labels, step.parents, step.origins, strict=True)
    for node, (label, parent, origin) in enumerate(described, 1):
        style, name, _ = _ORIGINS[origin]
        accepted = Text.assemble((f"{label!r} ✓", style), (f"  {name}", "dim"))
        nodes.append(nodes[parent].add(accepted if node in step.path else Text(repr(label), "dim")))
    if step.pieces[-1][1] == BONUS:
        bonus = Text.assemble(repr(step.pieces[-1][0]), ("  bonus", "dim"))
        nodes[step.path[-1] if step.path else 0].add(bonus)
    console.print(nodes[0])


def show_race(
    console: Console, plain: Run, trees: Run, setting: Mapping[str, str], rounds: int
) -> None:
    _heading(console, "Plain vLLM beside DDTree")
    table = display.table(None, "", "tokens", "steps", "tokens a step", "tokens a second", "")
    table.columns[-1].justify = "left"
    fastest = max(plain.speed, trees.speed)
    for name, run, style in (("plain vLLM", plain, "dim"), ("DDTree", trees, "green")):
        steps = (run.steps or 0) + 1  # with the prefill
        bar = "━" * round(_BAR_WIDTH * run.speed / fastest)
        table.add_row(
            name,
            str(run.num_tokens),
            str(steps),
            f"{run.num_tokens / steps:.2f}",
            f"{run.speed:.1f}",
            Text.assemble((bar, style), (f" {run.speed / plain.speed:.2f}x", "bold")),
        )
    console.print(table)
    about = f"{setting['device']}, {setting['dtype']}; the median of {rounds} alternating runs."
    console.print(about, style="dim")


def show_same(console: Console, num_tokens: int) -> None:
    console.print(f"✓ Same text: all {num_tokens} tokens are equal.", style="bold green")


def show_flip(console: Console, flip: Flip, dtype: str, is_near_tie: bool) -> None:
    found = (
        f"The texts are the same up to token {flip.position}, where plain vLLM has {flip.plain!r} "
        f"and DDTree has {flip.ddtree!r}. The logit gap is {flip.logit_gap:.3g}"
    )
    if not is_near_tie:
        console.print(f"{found}, more than rounding explains. Please report this.", style="red")
        return
    advice = "" if dtype == "float32" else " With --dtype float32 such flips all but vanish."
    console.print(
        f"{found}: a near tie, which {dtype} rounding can flip, as it does between batch sizes in "
        f"plain vLLM.{advice}",
        style="yellow",
    )
