"""Images a second in `gnnprune.retrain`, beside plain PyTorch loops on the same pruned network."""

import argparse
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import gnnprune
from gnnprune.zoo.catalog import NetworkSpec, build_network
from mlbase.batches import Batch
from mlbase.modules import clone
from mlbase.tasks.kinds.classification import Classification

_BATCH = 64


def plain_loop(
    model: nn.Module, teacher: nn.Module | None, data: list[tuple[Tensor, Tensor]]
) -> None:
    model = clone(model).train()
    optimizer = torch.optim.SGD(model.parameters(), 0.003, 0.9, weight_decay=5e-4, nesterov=True)
    for images, labels in data:
        loss = F.cross_entropy(logits := model(images), labels)
        if teacher:
            with torch.no_grad():
                reference = teacher(images)
            loss = loss + Classification().distance(logits, reference, Batch((images,)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def compare(net: str, steps: int) -> None:
    model = build_network(NetworkSpec(net, 10, (3, 32, 32))).eval()
    data = [(torch.randn(_BATCH, 3, 32, 32), torch.randint(10, (_BATCH,))) for _ in range(steps)]
    small = gnnprune.prune(model, data[:1], max_macs=0.5, scorer="random", refit=False)
    loops: dict[str, Callable[[], object]] = {
        "gnnprune.retrain": lambda: gnnprune.retrain(small, data, lr=0.003),
        "plain, distilling as we do": lambda: plain_loop(small.model, model, data),
        "plain, labels alone": lambda: plain_loop(small.model, None, data),
    }
    best = dict.fromkeys(loops, 0.0)
    for name, loop in [*loops.items()] * 2:
        start = time.perf_counter()
        loop()
        best[name] = max(best[name], steps * _BATCH / (time.perf_counter() - start))
    print("\n".join(f"| {net} | {name} | {rate:.0f} |" for name, rate in best.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--net", default="ResNet56")
    parser.add_argument("--steps", type=int, default=30)
    compare(**vars(parser.parse_args()))
