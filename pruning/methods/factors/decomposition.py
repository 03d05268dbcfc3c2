"""Thin factors of a kernel W (k, d, K), with K taps, that change the network's output least.

To second order, a change E of the kernel costs |Lg^T E Lc Lt|^2, where Lg Lg^T is the Fisher matrix
of the layer's outputs, Lc Lc^T the second moment of its input channels, and Lt Lt^T the correlation
of the pixels under the taps. So the whitened kernel is fitted by plain least squares, and each
factor is then taken back.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from mlbase.devices import in_float64
from mlbase.products import gram, linear
from mlbase.progress import check_time

# Of the mean eigenvalue, in the first and the last sweep. Without it, large terms cancel each
# other, which 8 bits cannot follow.
_FIRST_DAMPING, _LAST_DAMPING = 0.1, 0.0015
# Each step goes this far past its solution, which saves about three sweeps in four.
_OVER_RELAXATION = 1.75


@dataclass(frozen=True)
class Whitened:
    """The `kernel` (k, d, K), and the Cholesky factors that whitened its three axes."""

    kernel: Tensor
    roots: tuple[Tensor, Tensor, Tensor]

    @classmethod
    def of(
        cls, weight: Tensor, fisher: Tensor, moment: Tensor, taps: Tensor, inputs: Tensor
    ) -> "Whitened":
        """Only the mask `inputs` (d,) is read. Those stand in for the others, as far as they
        predict them: W S_ak S_kk^-1 Lc = W S_ak Lc^-T."""
        roots = _root(fisher), _root(moment[inputs][:, inputs]), _root(taps)
        right = roots[1].T
        if not inputs.all():
            right = torch.linalg.solve_triangular(roots[1], moment[inputs], upper=False)
        kernel = linear((weight @ roots[2]).mT.contiguous(), right.contiguous()).mT
        kernel = (roots[0].T @ kernel.flatten(1)).view(kernel.shape)
        return cls(kernel, roots)

    def tails(self, shape: tuple[int, ...]) -> Tensor:
        """(n + 1,): the error left by each rank of a matrix whose rows are the outputs with half of
        the axes of the taps, of this `shape`."""
        matrix = self.kernel.unflatten(2, (math.prod(shape[: len(shape) // 2]), -1))
        matrix = matrix.transpose(1, 2).flatten(2).flatten(0, 1)
        values = torch.linalg.eigvalsh(gram(matrix if len(matrix) > matrix.shape[1] else matrix.T))
        return F.pad(values.clamp_min(0).cumsum(0).flip(0), (0, 1)).cpu()

    def fit(self, rank: int, sweeps: int, seed: int) -> tuple[list[Tensor], float]:
        """Factors (k, r), (d, r) and (K, r), and the squared error of their product."""
        is_matrix = self.kernel.shape[2] == 1
        a, b, c = self._truncated(rank) if is_matrix else self._alternated(rank, sweeps, seed)
        cross = ((a.T @ self.kernel.flatten(1)).view(rank, len(b), -1) * b.T[..., None]).sum(1)
        own = (gram(a) * gram(b) * gram(c)).sum()
        error = float(self.kernel.square().sum() - 2 * (cross * c.T).sum() + own)
        pairs = zip(self.roots, (a, b, c), strict=True)
        return [torch.linalg.solve_triangular(root.T, x, upper=True) for root, x in pairs], error

    def _truncated(self, rank: int) -> tuple[Tensor, Tensor, Tensor]:
        matrix = self.kernel[..., 0]
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        a, b = (
            F.pad(x[:, :rank], (0, max(0, rank - len(values)))) for x in (left * values, right.T)
        )
        return a, b, matrix.new_ones(1, rank)

    def _alternated(self, rank: int, sweeps: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """The canonical polyadic decomposition, by damped, over-relaxed alternating least squares.
        The factors have columns of length 1, and the last solution gives their sizes."""
        generator, by_taps = torch.Generator().manual_seed(seed), self.kernel.mT.contiguous()
        a, b, c = (
            F.normalize(torch.randn(n, rank, generator=generator).to(by_taps), dim=0)
            for n in self.kernel.shape
        )
        by_inputs, of_inputs = by_taps.permute(2, 1, 0).contiguous(), gram(b)
        dampings = torch.logspace(math.log10(_FIRST_DAMPING), math.log10(_LAST_DAMPING), sweeps)
        for sweep, damping in enumerate(dampings.tolist()):
            check_time()
            stride, of_taps = _OVER_RELAXATION if 0 < sweep < sweeps - 1 else 1, gram(c)
            right = (linear(by_taps, b.T.contiguous()) * c).sum(1)
            a = _moved(a, _solved(right, of_inputs * of_taps, damping), stride)
            mixed, of_outputs = linear(by_inputs, a.T.contiguous()), gram(a)
            b = _moved(b, _solved((mixed * c).sum(1), of_outputs * of_taps, damping), stride)
            of_inputs = gram(b)
            sized = _solved((mixed * b[:, None]).sum(0), of_outputs * of_inputs, damping)
            c = _moved(c, sized, stride)
        return a * sized.norm(dim=0), b, c


def _solved(right: Tensor, normal: Tensor, damping: float) -> Tensor:
    normal.diagonal().add_(damping)
    return torch.cholesky_solve(right.T, torch.linalg.cholesky_ex(normal).L).T


def _moved(factor: Tensor, solution: Tensor, stride: float) -> Tensor:
    return F.normalize(factor.lerp(F.normalize(solution, dim=0), stride), dim=0)


def _root(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(in_float64(matrix)).L.float().to(matrix.device)
