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
        """The canonical polyadic decomposition, by damped alternating least squares."""
        generator, by_taps = torch.Generator().manual_seed(seed), self.kernel.mT.contiguous()
        a, b, c = (torch.randn(n, rank, generator=generator).to(by_taps) for n in self.kernel.shape)
        by_inputs = by_taps.permute(2, 1, 0).contiguous()
        for damping in torch.logspace(
            math.log10(_FIRST_DAMPING), math.log10(_LAST_DAMPING), sweeps
        ):
            check_time()

            def solved(right: Tensor, normal: Tensor, damping: Tensor = damping) -> Tensor:
                normal.diagonal().add_(float(damping))
                return torch.cholesky_solve(right.T, torch.linalg.cholesky_ex(normal).L).T

            b, c = F.normalize(b, dim=0), F.normalize(c, dim=0)
            of_taps = gram(c)
            a = solved((linear(by_taps, b.T.contiguous()) * c).sum(1), gram(b) * of_taps)
            a = F.normalize(a, dim=0)
            mixed, of_outputs = linear(by_inputs, a.T.contiguous()), gram(a)
            b = F.normalize(solved((mixed * c).sum(1), of_outputs * of_taps), dim=0)
            c = solved((mixed * b[:, None]).sum(0), of_outputs * gram(b))
        sizes = c.norm(dim=0).clamp_min(1e-30)
        return a * sizes, b, c / sizes


def _root(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(in_float64(matrix)).L.float().to(matrix.device)
