import pytest
import torch

from vllm_ddtree.tree.calibration import noise_weights

DEPTHS = torch.arange(1, 16, dtype=torch.int32)


def test_greedy_rows_keep_their_logits_exactly():
    logit, noise = noise_weights(torch.zeros(15), DEPTHS)
    assert logit.dtype == noise.dtype == torch.float32
    assert logit.eq(1).all() and noise.eq(0).all()


def test_noise_counts_more_when_hot_and_less_when_deep():
    temperature = torch.tensor([0.05, 0.3, 1.0, 2.0]).repeat_interleave(15)
    noise = noise_weights(temperature, DEPTHS.repeat(4))[1].view(4, 15)
    assert noise.gt(0).all() and noise.diff(dim=0).gt(0).all() and noise.diff(dim=1).lt(0).all()
    assert noise[0].max() < 0.05 and noise.max() < 1


@pytest.mark.parametrize("error", [0.1, 2.0], ids=["good drafter", "poor drafter"])
@pytest.mark.parametrize("temperature", [0.6, 1.0, 2.0])
@pytest.mark.parametrize("depth", [1, 15])
def test_coupling_guesses_more_picks(error, temperature, depth):
    torch.manual_seed(0)
    drafter = 2 * torch.randn(20_000, 16)
    target = drafter + error * torch.randn_like(drafter)
    noise = -torch.empty_like(drafter).exponential_().log()
    picks = (target / temperature + noise).argmax(1)
    a, b = noise_weights(torch.tensor([temperature]), torch.tensor([depth]))
    assert (a * drafter + b * noise).argmax(1).eq(picks).sum() > drafter.argmax(1).eq(picks).sum()
