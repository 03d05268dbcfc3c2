"""Rounding an encoder-decoder, where one wrong token changes all that follow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from graphs.ir.program import Program
from mlbase.tasks.kinds.language import SequenceToSequence
from pruning.core.calibration import Calibration
from pruning.core.evaluator import Evaluator
from quant.network.layers import Layer
from quant.rounding.reconstruction import at_nearest_codes, reconstruct

_DECODER_BLOCK = 32


def decoder_in_blocks(
    layers: Sequence[Layer], program: Program, task: SequenceToSequence
) -> list[Layer]:
    """The kernel for blocks takes all 8 bits without saturating. It is slower than the plain one,
    but least so for the single token that a decoder reads at a time."""
    example = program.signature.example
    places = zip(program.inputs, example.inputs, strict=True)
    stream = program.following(name for name, x in places if x is task.ids(example))
    return [
        replace(x.switched(full_range=True), needs_blocks=True, block=min(x.block, _DECODER_BLOCK))
        if x.block and x.calls and all(op.name in stream for op in x.calls)
        else x
        for x in layers
    ]


def checked_codes(
    calibration: Calibration,
    staged: Program,
    layers: Sequence[Layer],
    weight_bits: Mapping[str, int],
) -> Program:
    """As `reconstruct`. A source may be mostly silence or blank paper. Its rows then tell a
    regression far less than their number says, so its codes have to beat the nearest ones on other
    samples."""
    sample = calibration.sample
    if not (held := len(sample) // 4):
        return reconstruct(calibration, staged, layers, weight_bits)
    fitted, judged = (
        Calibration(calibration.program, part, calibration.task, calibration.seed)
        for part in (sample[:-held], sample[-held:])
    )
    ways = (
        reconstruct(fitted, staged, layers, weight_bits),
        at_nearest_codes(staged, layers, weight_bits),
    )
    return min(ways, key=Evaluator(judged).distance)
