"""Halve a small denoiser's MACs with no labels: the original's outputs teach the smaller one."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gnnprune


def waves(count: int) -> Tensor:
    """Sine waves (count, 1, 64) of random frequency and phase."""
    frequency, phase = torch.rand(2, count, 1, 1)
    return torch.sin(0.4 * frequency * torch.arange(64) + 6.28 * phase)


def noisy(signal: Tensor) -> Tensor:
    return signal + 0.3 * torch.randn_like(signal)


def trained_denoiser() -> nn.Module:
    model = nn.Sequential(
        *(nn.Conv1d(1, 24, 7, padding=3), nn.ReLU()),
        *(nn.Conv1d(24, 24, 7, padding=3), nn.ReLU()),
        nn.Conv1d(24, 1, 7, padding=3),
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(150):
        clean = waves(32)
        F.mse_loss(model(noisy(clean)), clean).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def main() -> dict[str, float]:
    """Each network's error on new signals."""
    torch.manual_seed(0)
    model, data = trained_denoiser(), [noisy(waves(32)) for _ in range(8)]
    small = gnnprune.retrain(gnnprune.prune(model, data, max_macs=0.5), data, epochs=5)
    print(small)
    inputs = noisy(clean := waves(256))
    networks = {"none": nn.Identity(), "original": model, "pruned": small.model}
    return {name: F.mse_loss(network(inputs), clean).item() for name, network in networks.items()}


if __name__ == "__main__":
    print("Mean squared error:", main())
