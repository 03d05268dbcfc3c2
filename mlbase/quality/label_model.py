"""A classifier's drop in accuracy, with less noise than a count of its answers has.

Whether an answer that turned was right is mostly luck. So each label is modelled as drawn from
p = softmax(a z + b (z' - z)), for the original's logits z and the changed network's z', with a and
b fitted to all labels. The drop is the mean of p[argmax z] - p[argmax z']. A few hundred labels
say little of b / a, the weight that the changed network deserves beside the original. It lies
between 0, for pure noise, and a half, for an equal, so it has a prior.

Few answers turn, and which do is luck too: those that were nearly tied. So each sample also stands
for its neighbours, whose logits differ by noise of 1 / a and undergo the same change.

The model may be wrong about the answers that turned. That error is given a variance, which widens
the estimate's own and draws it towards the count. With many samples, the count is all that is left.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax
from torch import Tensor

from mlbase.tasks.kinds.class_scores import contending_classes

_NEIGHBOURS = 8
# The model's error, as a share of the answers that turned. `benchmarks/promise.py` checks it.
_MISFIT = 0.08
# On a and b, for logits of unit spread. It only keeps them finite where the labels cannot.
_PRECISION = 0.01
# The mean and deviation of b / a. Cuts of two ResNets and of DistilBERT show about 0.1 to 0.3. A
# higher mean gives a lower bound, so this is the low end.
_WEIGHT, _WEIGHT_DEVIATION = 0.1, 0.15


def likeliest_classes(old: Tensor, new: Tensor, labels: Tensor) -> Tensor:
    """From logits (M, C) and labels (M,), to rows (M, K, 3) for the classes that either network
    ranks highest: the two logits, and whether it is the label."""
    both = torch.stack([old, new], -1).float()
    both = both - both.amax(1, keepdim=True)
    classes = contending_classes(*both.unbind(-1))
    logits = both.take_along_dim(classes[..., None], 1)
    return torch.cat([logits, (classes == labels[:, None])[..., None]], -1).cpu()


def modelled_drop(rows: Tensor) -> tuple[float, float] | None:
    """The drop and its standard error, in points. None unless all logits are finite."""
    old, new, is_label = np.moveaxis(rows.double().numpy(), -1, 0)
    if not (len(rows) > 1 and rows.isfinite().all() and old.any()):
        return None
    x, count = np.stack([old, new - old], -1) / old.std(), len(rows)
    weights, covariance = _with_prior(*_fit(x[known := is_label.any(1)], is_label[known]))
    losses, slopes = zip(*(_loss(y, weights) for y in _neighbours(x, weights[0])), strict=True)
    expected, slope, turned = np.mean(losses, 0), np.mean(slopes, 0), _turned(old, new)
    counted = (turned * is_label).sum(1)
    variance = expected.var() / count + slope @ covariance @ slope
    luck = max(counted.var() / count - variance, 1 / count**2)
    misfit = (_MISFIT * turned.any(1).mean()) ** 2
    trust = misfit / (misfit + luck)
    drop = expected.mean() + trust * (counted - expected).mean()
    return 100 * float(drop), 100 * math.sqrt(variance + (1 - trust) * misfit)


def _neighbours(x: np.ndarray, sharpness: float) -> Iterator[np.ndarray]:
    """Features like x (M, K, 2). A change that only scales the logits scales their noise too, and
    so turns no answer."""
    old, change = np.moveaxis(x - x.mean(1, keepdims=True), -1, 0)
    direction = np.array([1, np.vdot(old, change) / np.vdot(old, old)]) / max(sharpness, 1)
    generator = np.random.default_rng(0)
    for _ in range(_NEIGHBOURS):
        yield x + generator.standard_normal((*old.shape, 1)) * direction


def _turned(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """(M, K): 1 at the original's answer and -1 at the changed one, where they differ."""
    classes = np.eye(old.shape[1])
    return classes[old.argmax(1)] - classes[new.argmax(1)]


def _loss(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each sample's expected loss (M,), and the gradient (2,) of their mean in the weights."""
    p, centred = _probabilities(x, weights)
    lost = _turned(x[..., 0], x.sum(-1)) * p
    return lost.sum(1), np.einsum("mk,mki->i", lost, centred) / len(x)


def _fit(x: np.ndarray, is_label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The likeliest weights (2,) for features x (M, K, 2), and their covariance."""

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        surprise = -(is_label * log_softmax(x @ weights, 1)).sum()
        gradient = -np.einsum("mk,mki->i", is_label, _probabilities(x, weights)[1])
        return surprise + _PRECISION * weights @ weights / 2, gradient + _PRECISION * weights

    def hessian(weights: np.ndarray) -> np.ndarray:
        p, centred = _probabilities(x, weights)
        return np.einsum("mk,mki,mkj->ij", p, centred, centred) + _PRECISION * np.eye(2)

    weights = minimize(loss, np.array([1.0, 0.0]), method="trust-exact", jac=True, hess=hessian).x
    return weights, np.linalg.inv(hessian(weights))


def _with_prior(weights: np.ndarray, covariance: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Gaussian update for one more observation: b - m a = 0, give or take s a."""
    row = np.array([-_WEIGHT, 1])
    gain = covariance @ row / (row @ covariance @ row + (_WEIGHT_DEVIATION * weights[0]) ** 2)
    return weights - gain * (row @ weights), covariance - np.outer(gain, row @ covariance)


def _probabilities(x: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """p (M, K), and the features less their mean under it, which is the gradient of log p."""
    p = np.exp(log_softmax(x @ weights, 1))
    return p, x - np.einsum("mk,mki->mi", p, x)[:, None]
