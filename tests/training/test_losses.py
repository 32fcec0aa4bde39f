import numpy as np
import pytest
import torch

from adapterctl.training.losses import CrossEntropy


@pytest.mark.parametrize("spread", [1, 1000])
def test_cross_entropy_and_its_gradient_are_torchs(spread):
    torch.manual_seed(0)
    start = (spread * torch.randn(4, 11, dtype=torch.float64)).requires_grad_()
    rows, targets = np.array([0, 0, 0, 1, 2, 3]), np.array([5, 5, 2, 0, 10, 5])  # Shared places.
    found = CrossEntropy.apply(start.clone(), rows, targets)
    wanted = torch.nn.functional.cross_entropy(start[rows], torch.tensor(targets), reduction="sum")
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(
        *(torch.autograd.grad(0.3 * loss, start) for loss in (found, wanted))
    )
