"""What sparsity and set bits leave of the work in layers with weights."""

from collections.abc import Iterable

from energy.counts import LayerCounts

METERS = ("mac", "sac", "mac2", "sac2", "avg_bit", "avg_wgt", "avg_act")


def read_meters(counts: Iterable[LayerCounts]) -> dict[str, float]:
    """Per sample, over these layers together. The meters of set bits need integer weights.

    `mac2` and `sac2` are `mac` and `sac` as if no input were zero. `avg_wgt` and `avg_act` are
    the non-zero fractions of the weights and of the inputs, and `avg_bit` is per weight.
    """
    layers = [x for x in counts if x.macs and x.weights]
    if not layers:
        return {}
    inputs = sum(x.inputs for x in layers)
    meters = {
        "mac": sum(x.mac for x in layers),
        "mac2": sum(x.macs * x.weight_density for x in layers),
        "avg_wgt": sum(x.nonzero_weights for x in layers) / sum(x.weights for x in layers),
        "avg_act": sum(x.nonzero_inputs for x in layers) / inputs if inputs else 1.0,
    }
    if integer := [(x, x.set_bits) for x in layers if x.set_bits is not None]:
        weights = sum(x.weights for x, _ in integer)
        meters["sac"] = sum(x.sac or 0 for x, _ in integer)
        meters["sac2"] = sum(x.macs * ones for x, ones in integer)
        meters["avg_bit"] = sum(x.weights * ones for x, ones in integer) / weights
    return {name: meters[name] for name in METERS if name in meters}
