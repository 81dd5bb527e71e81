"""The lookup path in plain torch. Sources are ranked and vote in integers, so ties are exact."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F

from vllm_ddtree.tree.lookup import constants as c
from vllm_ddtree.tree.structs import Candidates, Lookup


class Step(NamedTuple):
    """One depth of every request's path."""

    tokens: torch.Tensor  # [R]; -1 where there is no source
    probability: torch.Tensor  # [R], the drafter's
    features: torch.Tensor  # [R, len(COEFFICIENTS)]


def find_lookup(
    all_token_ids: torch.Tensor,
    lengths: torch.Tensor,
    idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    candidates: Candidates,
    out: Lookup,
) -> None:
    slots = idx_mapping.clamp(min=0)
    roots = (lengths[slots] * (idx_mapping >= 0)).long() - 1
    text = all_token_ids[slots]
    on_host = text.device.type == "cpu"  # where it is free to look at the data, and skip work
    if on_host:
        text = text[:, : max(1, int(roots.max()) + 1)]
    out.tokens.fill_(-1)
    out.weights.zero_()
    reach = torch.ones_like(out.weights[:, 0])
    path = steps(text, roots, temperature[slots], candidates)
    for depth, step in zip(range(out.tokens.shape[1]), path, strict=False):
        terms = zip(c.COEFFICIENTS, step.features.unbind(1), strict=True)
        logit = torch.stack([coefficient * feature for coefficient, feature in terms]).sum(0)
        weight = logit.sigmoid().clamp(max=c.MAX_WEIGHT)
        reach = reach * (weight + (1 - weight) * step.probability) * (step.tokens >= 0)
        alive = reach >= c.MIN_REACH
        out.tokens[:, depth] = step.tokens.where(alive, -1)
        out.weights[:, depth] = weight.where(alive, 0)
        if on_host and not alive.any():
            break


def steps(
    text: torch.Tensor,  # [R, width]
    roots: torch.Tensor,  # [R] positions in the text
    temperature: torch.Tensor,  # [R]
    candidates: Candidates,
) -> Iterator[Step]:
    """The path, without end. It does not depend on the coefficients, which can be fitted to it."""
    roots = roots[:, None]
    drafted, probabilities = _drafts(candidates, len(roots))
    sources, valid, run, likeness = _find_sources(text, roots, drafted[:, :, 0])
    periods = (roots - sources).clamp(min=1)
    for depth in count():
        tokens = text.gather(1, (sources + 1 + depth % periods).where(valid, 0))
        tokens = tokens.long().where(valid, -1)
        row = min(depth, drafted.shape[1] - 1)
        known = probabilities[:, row] * (row == depth)
        votes = ((4 * run + 1) << (likeness >> 5)) * valid

        # Ties go to the better source, and last to the drafter.
        options = torch.cat([tokens, drafted[:, row, :1]], 1)[:, :, None]
        q = ((options == drafted[:, row, None]) * known[:, None]).sum(2)
        totals = ((options == tokens[:, None]) * votes[:, None]).sum(2)
        merits = (totals + c.FREE_VOTES) * (q + c.FLOOR)
        winner = merits.argmax(1, keepdim=True)
        token, q = options[:, :, 0].gather(1, winner), q.gather(1, winner)[:, 0]
        agrees = (tokens == token) & valid
        longest = (run * agrees).amax(1).float()

        features = [
            torch.ones_like(q),
            (votes * agrees).sum(1).float().log1p(),
            (votes * ~agrees).sum(1).float().log1p(),
            longest.log1p(),
            (longest == c.WINDOW).float(),
            (run * agrees > 0).sum(1).float().log1p(),
            q,
            (100 * q).log1p(),
            known[:, 0],
            torch.full_like(q, 1 / (depth + 1)),
            temperature,
        ]
        yield Step(token[:, 0].where(valid[:, 0], -1), q, torch.stack(features, 1))
        run, likeness = _advance(run, likeness, agrees)


def _drafts(candidates: Candidates, num_reqs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The leading candidates and their probabilities, each [R, L, at most NUM_CANDIDATES]."""
    tokens = candidates.tokens[:, : c.NUM_CANDIDATES]
    edges = candidates.scores[:, : c.NUM_CANDIDATES] - candidates.log_total[:, None]
    probabilities = edges.clamp(max=0).exp().nan_to_num(0)
    return tokens.unflatten(0, (num_reqs, -1)), probabilities.unflatten(0, (num_reqs, -1))


def _advance(
    run: torch.Tensor, likeness: torch.Tensor, matches: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A run counts the latest matches in a row. Likeness, up to 256, forgives older misses."""
    return (run + 1).clamp(max=c.WINDOW) * matches, likeness - (likeness >> 2) + 64 * matches.int()


def _find_sources(
    text: torch.Tensor, roots: torch.Tensor, first_choices: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Positions, validity, run and likeness, each [R, sources]; best first, then latest first."""
    width = text.shape[1]
    positions = torch.arange(width, device=text.device)
    padded = F.pad(text, (c.WINDOW, c.LOOKAHEAD), value=-1)
    run = likeness = torch.zeros_like(text)
    for back in reversed(range(c.WINDOW)):
        wanted = padded.gather(1, roots + c.WINDOW - back)
        matches = (padded[:, c.WINDOW - back :][:, :width] == wanted) & (wanted >= 0)
        run, likeness = _advance(run, likeness, matches)

    scores = 32 * run.clamp(max=8) + likeness
    for ahead, choice in enumerate(first_choices[:, : c.LOOKAHEAD, None].unbind(1), 1):
        matches = (padded[:, c.WINDOW + ahead :][:, :width] == choice) & (choice >= 0)
        scores = scores + (96 >> ahead) * (matches & (positions + ahead <= roots))
    keys = (scores * (positions < roots)) << 32 | positions
    keys, sources = keys.topk(min(c.NUM_SOURCES, width))
    return sources, keys >> 32 > 0, run.gather(1, sources), likeness.gather(1, sources)
