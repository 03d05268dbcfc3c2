"""Putting a result's folder together."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from gnnprune.deploy.card import CARD_FILE, model_card
from gnnprune.deploy.figures import describe_size, describe_time, describe_timer
from gnnprune.deploy.files import ONNX_FOLDER, write_model
from gnnprune.zoo.companions import Companions
from graphs.ir.signature import Signature
from graphs.ir.tracing.agreement import lifelike
from graphs.runtime.writing.interface import Interface
from mlbase.io.writing import whole_folder


def write_folder(
    folder: Path,
    model: nn.Module,
    signature: Signature,
    companions: Companions,
    interface: Interface,
    *,
    figures: str,
    is_timed: bool,
    add_report: Callable[[Path], None],
) -> None:
    """Whole or not at all. The card has the `figures`, the size, and a time of its own unless one
    of them `is_timed`."""
    with whole_folder(folder) as scratch:
        write_model(scratch, model, signature, companions := companions.fetched(), interface)
        lines = [figures, describe_size(files := scratch / ONNX_FOLDER)]
        if not is_timed:
            example = lifelike(model, signature.example)
            lines.append(describe_time(files, example, companions.generating))
        card = model_card(companions, folder.resolve().name, [*lines, describe_timer()])
        (scratch / CARD_FILE).write_text(card, encoding="utf-8")
        add_report(scratch)
