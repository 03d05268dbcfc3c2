"""LeNet-5 (LeCun et al., 1998), with ReLU and max pooling."""

from torch import Tensor, nn
from torch.nn import functional as F

from mlbase.errors import InputError


class LeNet5(nn.Module):
    """Images (N, in_channels, *size) to logits (N, classes)."""

    def __init__(
        self, classes: int = 10, in_channels: int = 1, size: tuple[int, int] = (32, 32)
    ) -> None:
        super().__init__()
        height, width = (((side - 4) // 2 - 4) // 2 for side in size)
        if min(height, width) < 1:
            raise InputError(f"LeNet5 needs images of 16x16 or more, not {size[0]}x{size[1]}.")
        self.conv1 = nn.Conv2d(in_channels, 6, 5)
        self.conv2 = nn.Conv2d(6, 16, 5)
        self.fc1 = nn.Linear(16 * height * width, 120)
        self.fc2 = nn.Linear(120, 84)
        self.fc3 = nn.Linear(84, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.relu(self.conv1(x)), 2)
        x = F.max_pool2d(F.relu(self.conv2(x)), 2)
        return self.fc3(F.relu(self.fc2(F.relu(self.fc1(x.flatten(1))))))
