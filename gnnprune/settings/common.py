"""What every command that opens a network takes."""

from dataclasses import dataclass

from gnnprune.settings.options import FINITE, POSITIVE, SEED, Checked, option

DEFAULT_NET = "WRN_40_2"
DEFAULT_DATA = "demo"
DEFAULT_CALIBRATION = 1024


@dataclass(frozen=True)
class Source(Checked):
    """The network, its weights and its data. `evaluate.py` takes these from a training run."""

    net: str | None = option(
        None,
        "WRN_d_k, LeNet5, ResNet20/32/44/56/110, a torchvision name, timm:NAME or "
        f"path/file.py:Class (default: {DEFAULT_NET})",
    )
    weights: str | None = option(
        None, "a checkpoint (default: bundled or published weights for this network and data)"
    )
    data: str | None = option(
        None,
        "demo, cifar10, cifar100, mnist, fashion-mnist, an image folder or an .npz "
        f"(default: {DEFAULT_DATA})",
    )
    data_dir: str | None = option(None, "where named data sets are kept (default: ./data)")
    mean: tuple[float, ...] | None = option(
        None,
        "per channel, for pixels in 0..1 (default: the network's)",
        FINITE,
        nargs="+",
        type=float,
    )
    std: tuple[float, ...] | None = option(
        None, "per channel (default: the network's)", POSITIVE, nargs="+", type=float
    )
    image_size: int | None = option(
        None,
        "the side that images are resized and cropped to (default: the network's)",
        POSITIVE,
        type=int,
    )


@dataclass(frozen=True)
class Common(Source):
    seed: int = option(0, "for every random choice", SEED)
    device: str | None = option(None, "cpu, cuda or cuda:N (default: a GPU where there is one)")
    calibration: int = option(
        DEFAULT_CALIBRATION, "training samples to score, refit and quantize on", POSITIVE
    )
    keep: tuple[str, ...] = option(
        (), "layers that keep all their output channels", nargs="+", type=str, metavar="REGEX"
    )


@dataclass(frozen=True)
class InspectSettings(Common):
    input_shape: tuple[int, ...] = option(
        (),
        "one sample's shape, such as 3 224 224, in place of --data",
        POSITIVE,
        nargs="+",
        type=int,
    )
