"""Rebuild the bundled scorers: train tiny networks, cut them and published ones, and fit to that.

It goes on from what `--folder` holds. Under `torchrun`, the ranks share the networks. Both scorers
are also fitted with no edges, into that folder.
"""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gnn.scorer import GNNScorer
from gnnprune.bundled import CIFAR10_WEIGHTS, SCORER, WEIGHTS_SCORER
from gnnprune.opening.inputs import open_inputs
from gnnprune.settings.common import Common
from mlbase.devices import pick_device
from mlbase.ranks import is_leader, joined

from corpus.fitting import CurveExample, RankingExample, fitted_scorer
from corpus.members import TRAINING, VALIDATION, Corpus, Member
from corpus.problems import Sources

_MINILM = "hf:sentence-transformers/all-MiniLM-L6-v2"
_RERANKER, _DINOV2 = "hf:cross-encoder/ms-marco-MiniLM-L6-v2", "hf:facebook/dinov2-small"
# They are few, and more like what users bring than the tiny ones are.
_PUBLISHED_WEIGHT = 3
_TIMM = {
    "convnext_atto.d2_in1k": 64,
    "mobilenetv2_100.ra_in1k": 64,
    "efficientnet_b0.ra_in1k": 0,
    "resnet50.a1_in1k": 0,
}


def published(given: argparse.Namespace) -> list[Member]:
    def member(
        name: str, net: str, data: Path | str, scored: int, fitted: int, **options: Any
    ) -> Member:
        settings = Common(net, data=str(data), calibration=scored, device=given.device, **options)
        return Member(name, lambda: open_inputs(settings).analyse(), fitted)

    sentences, images = {"no_labels": True, "max_length": 32}, {"image_size": 128}
    return [
        member("minilm", _MINILM, given.sst2, 1024, 128, task="embedding", no_labels=True),
        member("reranker", _RERANKER, given.sst2, 768, 96, task="outputs", **sentences),
        member("pythia", "hf:EleutherAI/pythia-14m", given.wikitext, 256, 32, max_length=64),
        member("dinov2", _DINOV2, given.imagenet, 256, 32, task="embedding", image_size=98),
        member("wrn-cifar10", "WRN_40_2", given.cifar10, 512, 64, weights=str(CIFAR10_WEIGHTS)),
        member("wrn-fashion-mnist", "WRN_40_2", "demo", 1024, 0),
        *(
            member(name, f"timm:{name}", given.imagenet, 512, fitted, **images)
            for name, fitted in _TIMM.items()
        ),
    ]


def fit(corpus: Corpus, training: Sequence[Member], validation: Sequence[Member]) -> None:
    """A member that is listed several times counts so often."""
    read = {member: corpus.read(member) for member in dict.fromkeys([*training, *validation])}
    curves = {x: CurveExample.of(*own) for x, own in read.items() if x.fitted}
    taught = [curves[member] for member in training if member in curves]
    (teacher := fitted_scorer(taught)).save(SCORER)
    fitted_scorer(taught, edges=False).save(corpus.folder / "curves-no-edges.safetensors")
    for member in validation:
        before, after = map(curves[member].typical_error, (GNNScorer.untrained("curves"), teacher))
        print(f"{member.name}: damage is off by {before:.2f} in the prior, and {after:.2f} now")

    rankings = {x: RankingExample.of(read[x][0], teacher) for x in dict.fromkeys(training)}
    ranked = [rankings[member] for member in training]
    fitted_scorer(ranked).save(WEIGHTS_SCORER)
    fitted_scorer(ranked, edges=False).save(corpus.folder / "weights-no-edges.safetensors")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--cifar10", "--imagenet", "--sst2", "--wikitext"):
        parser.add_argument(name, required=True, type=Path, metavar="PATH")
    parser.add_argument("--folder", type=Path, default=Path("runs/corpus"))
    parser.add_argument("--device")
    parser.add_argument("--only", metavar="REGEX", help="measure these networks, and fit nothing")
    given = parser.parse_args()

    sources = Sources(given.cifar10, given.sst2, given.wikitext)
    corpus = Corpus(given.folder, sources, pick_device(given.device))
    training = [*_PUBLISHED_WEIGHT * published(given), *map(corpus.tiny, TRAINING)]
    validation = [corpus.tiny(network) for network in VALIDATION]
    chosen = [x for x in (*training, *validation) if re.search(given.only or "", x.name)]
    with joined():
        for member in corpus.measure(chosen):
            print(f"Measured {member.name}", flush=True)
        fits = is_leader() and not given.only
    if fits:
        fit(corpus, training, validation)


if __name__ == "__main__":
    main()
