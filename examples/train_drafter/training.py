"""Stage 2: distil the drafter from the answers, with checkpoints."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from examples.train_drafter.allowance import Allowance
from examples.train_drafter.objective import Objective
from examples.train_drafter.storage import restore, store
from examples.train_drafter.student import Student
from examples.train_drafter.target import Answer, Target

_ANSWERS_PER_STEP = 8
_MATRIX_RATE, _GAIN_RATE = 0.015, 0.008
_INHERITED_SHARE = 0.25  # of those rates, for weights that start out trained
_CHECKPOINT_SECONDS = 60


class _Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised. torch's own insists on bf16, which most CPUs only emulate."""

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.dtype = dtype

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 0.1)
                update = self._orthogonalise(matrix.grad.lerp(momentum, 0.9))
                matrix.mul_(1 - 0.04 * group["lr"]).sub_(update, alpha=group["lr"])

    def _orthogonalise(self, x: torch.Tensor) -> torch.Tensor:
        """Newton-Schulz steps with Jordan's coefficients push all singular values towards 1."""
        if x.shape[0] > x.shape[1]:
            return self._orthogonalise(x.T).T
        x = (x / (x.norm() + 1e-9)).to(self.dtype)
        for _ in range(5):
            gram = x @ x.T
            x = x.addmm(gram.addmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
        return x


def _groups(drafter: Student, ndim: int) -> list[dict[str, Any]]:
    """The matrices or the gains: the new ones, then any inherited ones."""
    named = [(n, p) for n, p in drafter.named_parameters() if p.ndim == ndim and p.requires_grad]
    new = [p for name, p in named if name not in drafter.inherited]
    old = [p for name, p in named if name in drafter.inherited]
    groups: list[dict[str, Any]] = [{"params": new}]
    if old:
        groups.append({"params": old, "share": _INHERITED_SHARE})
    return groups


def train(
    target: Target,
    drafter: Student,
    answers: Sequence[Answer],
    checkpoint: Path,
    seconds: float,
    max_steps: int | None = None,
) -> None:
    """Train until the time or the steps run out; the learning rate falls towards the nearer end."""
    objective = Objective(answers, target.head)
    muon = _Muon(_groups(drafter, ndim=2), target.dtype)
    adam = torch.optim.Adam(_groups(drafter, ndim=1), betas=(0.9, 0.95))
    parts = {"drafter": drafter, "muon": muon, "adam": adam}

    step, spent = 0, 0.0
    if checkpoint.exists():
        saved = restore(checkpoint)
        step, spent = saved["step"], saved["spent"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        for name, value in saved["whitening"].items():  # the answers may have grown since
            setattr(objective.whitening, name, value.to(target.device))

    def save() -> None:
        state = {name: part.state_dict() for name, part in parts.items()}
        progress = {"step": step, "spent": allowance.spent}
        store(checkpoint, {**state, **progress, "whitening": vars(objective.whitening)})

    with Allowance("Training", seconds, spent) as allowance:
        saved_at = time.monotonic()
        while (allowance.has_time() or not step) and (max_steps is None or step < max_steps):
            done = min(1.0, max(allowance.spent / seconds, step / (max_steps or torch.inf)))
            rate = min((step + 1) / 10, 1.0, (1.02 - done) / 0.6)
            for optimizer, peak in ((muon, _MATRIX_RATE), (adam, _GAIN_RATE)):
                for group in optimizer.param_groups:
                    group["lr"] = peak * rate * group.get("share", 1.0)

            torch.manual_seed(step)  # so a resumed run draws what an unbroken one would
            batch = [answers[index] for index in torch.randperm(len(answers))[:_ANSWERS_PER_STEP]]
            with torch.autocast(
                target.device.type, enabled=target.dtype == torch.bfloat16, dtype=torch.bfloat16
            ):
                loss = torch.stack([objective(drafter, answer) for answer in batch]).mean()
            drafter.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(drafter.parameters(), 1.0, error_if_nonfinite=True)
            muon.step()
            adam.step()

            step += 1
            allowance.set_postfix_str(f"step {step}, loss {loss.item():.2f}", refresh=False)
            if time.monotonic() - saved_at >= _CHECKPOINT_SECONDS:
                save()
                saved_at = time.monotonic()
        save()

    drafter.requires_grad_(False)
    if drafter.learns_fc:
        drafter.fc.weight.copy_(objective.whitening.fold_into(drafter.fc.weight))
