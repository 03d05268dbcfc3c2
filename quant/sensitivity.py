"""How much each layer suffers at each precision."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graphs import Execution, Program, cacheable, run
from quant.allocation import Sensitivity
from quant.placement import weight_axes
from quant.rounding import dequantize, quantize_weight
from trainloop import Batch, distillation_loss, track


@torch.no_grad()
def measure_sensitivities(
    program: Program, precisions: Sequence[int], sample: Sequence[Batch]
) -> list[Sensitivity]:
    """The rise in loss when one layer's weights leave the base precision, `precisions[0]`.

    The loss is distillation from the float network. It needs no labels, and it is far less noisy
    than cross-entropy on a few hundred samples. Each trial resumes just before its layer.
    """
    axes = weight_axes(program)
    sample = cacheable(program, sample)
    references = [run(program, batch) for batch in sample]
    paused = [Execution.start(program, batch) for batch in sample]

    def rounded(name: str, bits: int) -> Tensor:
        return dequantize(*quantize_weight(program.tensors[name], bits, axes[name]), axes[name])

    def loss_of(trial: Program) -> float:
        losses = [
            len(batch) * float(distillation_loss(execution.finish(trial), reference, batch.target))
            for execution, reference, batch in zip(paused, references, sample, strict=True)
        ]
        return sum(losses) / sum(map(len, sample))

    base = program.with_tensors({name: rounded(name, precisions[0]) for name in axes})
    base_loss = loss_of(base)
    first_use = {name: program.position[program.users[name][0].name] for name in axes}
    sensitivities = []
    for name in track(sorted(axes, key=first_use.__getitem__), "measuring sensitivities"):
        paused = [execution.advance(base, first_use[name]) for execution in paused]
        rises = {precisions[0]: 0.0}
        for bits in precisions[1:]:
            rises[bits] = loss_of(base.with_tensors({name: rounded(name, bits)})) - base_loss
        sensitivities.append(Sensitivity(name, program.tensors[name].numel(), rises))
    return sensitivities
