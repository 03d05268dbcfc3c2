"""What `prune`, `retrain`, `quantize`, `compress` and `open` return."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn

from gnnprune.deploy.folder import write_folder
from gnnprune.portable.blueprint import Blueprint
from gnnprune.portable.stock import check_hides_nothing, save_pretrained
from gnnprune.reports.layers import describe_bits, describe_cut
from gnnprune.reports.page import REPORT_FILE, describe_result
from gnnprune.reports.search import Candidate, Search
from gnnprune.results.saved import (
    ONNX_FILE,
    RECIPE_FILE,
    WEIGHTS_FILE,
    Origin,
    describe_sizes,
    load,
    save_model,
)
from gnnprune.zoo.companions import Companions
from graphs.ir.program import Part
from graphs.ir.signature import Signature
from graphs.runtime.onnx_files import Runtime
from graphs.runtime.writing.interface import Interface
from mlbase.devices import plain_torch
from mlbase.errors import InputError
from mlbase.io import stamps
from mlbase.io.files import read_json, reading
from mlbase.io.ownership import check_writable
from mlbase.io.writing import staged, write_text
from mlbase.modules import count_parameters
from mlbase.quality.comparison import Comparison
from mlbase.quality.meter import Validation
from mlbase.tasks.finding import TASKS
from mlbase.tasks.kinds.outputs import Outputs
from mlbase.tasks.task import Task
from pruning.recovery.training.early_stopping import RetrainingReport
from pruning.search.cutting import PruningReport
from quant.bits.energy_limit import EnergyLimit
from quant.bits.sensitivity import Sensitivities
from quant.network.parts import quantized_parts
from quant.report import BitReport

RESULT_FILES = (WEIGHTS_FILE, RECIPE_FILE, ONNX_FILE, f"{ONNX_FILE}.data")
"""What a folder may hold once a result is saved and exported there."""
_STEPS = {"pruning": "pruned", "quantization": "quantized", "parts": "quantized in parts"}


@dataclass(frozen=True, repr=False)
class Result:
    """A network that can be saved and exported. Both read `model`'s current weights, while
    `quality` is of the weights that it was made with."""

    model: nn.Module
    signature: Signature
    origin: Origin
    quality: Comparison | None = field(default=None, kw_only=True)

    def save(self, folder: str | Path) -> None:
        """Write `model.safetensors` and `recipe.json`, which `gnnprune.load` reads."""
        check_writable(Path(folder), [WEIGHTS_FILE, RECIPE_FILE])
        check_hides_nothing(Path(folder))
        recipe = {**self.origin.to_json(), "inputs": self.signature.to_json(), **self._details()}
        recipe["quality"] = self.quality and self.quality.to_json()
        with staged(Path(folder), RECIPE_FILE) as scratch:
            save_model(scratch, self.model, recipe)

    def save_pretrained(self, folder: str | Path) -> None:
        """Write a folder that `from_pretrained` opens, for a cut that was made `portable`."""
        if (Path(folder) / RECIPE_FILE).exists():
            raise InputError(f"{folder} holds a saved result, whose weights this would overwrite.")
        save_pretrained(self.model, Path(folder))

    def export(
        self,
        folder: str | Path,
        *,
        outputs: Sequence[str | int] | None = None,
        metadata: Mapping[str, Any] | None = None,
        tokenizer: Any = None,
    ) -> None:
        """Write a folder that the model's usual loader opens: the checked ONNX files, the config,
        the tokenizer or processor, any pooling, a model card and the report. It is written whole or
        not at all. `outputs` and `metadata` are as in `export_onnx`."""
        interface, companions = self._interface(outputs, metadata), self.companions
        companions = companions if tokenizer is None else companions.with_tokenizer(tokenizer)
        search = self._search
        write_folder(
            Path(folder),
            self.model,
            self.signature,
            companions,
            interface,
            figures=f"{self.quality or ''}\n{search.summary if search else ''}".strip(),
            is_timed=bool(search and search.minimize == "latency"),
            add_report=lambda scratch: self.write_report(scratch / REPORT_FILE),
        )

    def export_onnx(
        self,
        path: str | Path,
        *,
        check: bool = True,
        outputs: Sequence[str | int] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        """Write an ONNX file, once ONNX Runtime gives `model`'s outputs from it. Without `check`,
        it is not run, and only the axes that the data varied are sure to be free.

        It keeps only the `outputs` that are named or numbered, if any are. `metadata` adds to the
        file's, with `str` of each value.
        """
        interface = self._interface(outputs, metadata)
        Runtime.write(self.model, self.signature, Path(path), interface, check=check)

    @property
    def companions(self) -> Companions:
        """A result that was saved without them has at most its config."""
        if self.origin.companions:
            return self.origin.companions
        stock = self._details().get("transformers")
        model = Blueprint.from_json(stock).skeleton() if stock else self.model
        return Companions.of(model) or Companions()

    def _interface(self, outputs: Any, metadata: Mapping[str, Any] | None) -> Interface:
        if not isinstance(metadata, Mapping | None):
            raise InputError(f"metadata= is a dict, not a {type(metadata).__name__}.")
        known = replace(self.origin, companions=None).to_json()
        own = {key: json.dumps(known[key]) for key in ("classes", "preprocessing") if known[key]}
        given = {str(key): str(value) for key, value in (metadata or {}).items()}
        return Interface(own | given, [outputs] if isinstance(outputs, str | int) else outputs)

    @property
    def _search(self) -> Search | None:
        """The one that chose it in this process."""
        return None

    def write_report(self, path: str | Path) -> None:
        """Write one HTML page, with no script and nothing to fetch."""
        write_text(Path(path), self._html(whole_page=True), stamps.MARKUP)

    def _repr_html_(self) -> str:
        return self._html(whole_page=False)

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, [str(self.quality or ""), self._describe()]))

    def _describe(self) -> str:
        return f"The original {type(self.model).__name__}, unchanged"

    def _html(self, *, whole_page: bool) -> str:
        return describe_result(self.quality, self._describe(), None, whole_page=whole_page)

    def _details(self) -> dict[str, Any]:
        return describe_sizes(self.model)


@dataclass(frozen=True, repr=False)
class Pruned(Result):
    """`model` is the user's own class with smaller tensors. `original` teaches it in `retrain`.

    `metric` is the user's, for the original and for `model`, on the calibration sample.
    `precisions` and `energy` are what its budget expects of `quantize`, and `float_energy` is a
    limit that it meets without that. After a portable cut, `config_changes` gives each field of
    the config that changed, before and after. `retraining` says what the last `retrain` did. It
    judges on samples whose fingerprints are not among those `fitted` by refit. Later stages measure
    their quality on the same `validation`.
    """

    cut: PruningReport
    original: nn.Module
    parts: tuple[Part, ...] = ()
    metric: tuple[float, float] | None = None
    precisions: tuple[int, ...] = ()
    energy: EnergyLimit | None = None
    task: Task | None = None
    float_energy: EnergyLimit | None = None
    config_changes: dict[str, tuple[int, int]] | None = None
    fitted: frozenset[bytes] = frozenset()
    retraining: RetrainingReport | None = None
    validation: Validation | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A metric is often a lambda, which cannot be pickled."""
        return vars(self) | {"validation": (x := self.validation) and replace(x, metric=None)}

    @property
    def achieved(self) -> float | None:
        """Under a measured budget, the fraction of the original's time or energy. None while that
        waits for quantization, and under a counted budget, whose figures are in `cut`."""
        return self.cut.choice.achieved

    def _details(self) -> dict[str, Any]:
        return super()._details() | _provenance(self.cut, self.task)

    def _describe(self) -> str:
        cut = self.cut
        title = [
            f"{type(self.model).__name__}, pruned by {cut.budget}{self._outcome()}",
            f"Task: {self.task.name}" if self.task else "",
            f"Scorer: {cut.scorer}",
            str(self.retraining or ""),
        ]
        tables = describe_cut(cut, self.metric, self.parts, self.config_changes)
        return "\n\n".join(["\n".join(filter(None, title)), tables])

    def _outcome(self) -> str:
        if self.energy:
            return ", once it is quantized"
        return "" if self.achieved is None else f": {self.achieved:.1%}, {self.cut.choice.basis}"


@dataclass(frozen=True, repr=False)
class Quantized(Result):
    """`model` is a `QuantizedNetwork`, or with no bits at all a copy of the module. Of a network
    that cannot be captured whole, it is a copy in which each part is one.

    `asked` is the compression, and `sizes` are those of the float network. If that was a saved
    result, `quality` is beside it, and `opened_with` says what it had lost already.
    """

    quantization: BitReport
    asked: float | None
    sensitivities: Sensitivities
    sizes: dict[str, Any]
    cut: PruningReport | None
    task: Task | None = None
    opened_with: Comparison | None = None

    @property
    def achieved(self) -> float | None:
        """The fraction of the original's energy, under a budget of that. Else as for `Pruned`."""
        if self.quantization.unit == EnergyLimit.unit:
            return self.quantization.achieved
        return self.cut.choice.achieved if self.cut else None

    def _details(self) -> dict[str, Any]:
        return self.sizes | _provenance(self.cut, self.task)

    def _describe(self) -> str:
        report = self.quantization
        asked = "" if self.asked is None else f" (at most {self.asked:g} asked)"
        ones = (
            "" if report.set_bits is None else f", with {report.set_bits:.2f} set bits per weight"
        )
        title = f"Quantized to {report.achieved:.4f} of the fp32 {report.unit}{asked}{ones}"
        if self.opened_with:
            earlier = f"That is beside the saved network. Beside its original:\n{self.opened_with}"
            title = f"{earlier}\n\n{title}"
        return f"{title}\n\n{describe_bits(report, self.sensitivities)}"


@dataclass(frozen=True, repr=False)
class Compressed(Result):
    """The `search`'s choice. It is `made` by the stages: a `Quantized`, a `Pruned`, or a plain
    result that holds a copy of the original. `quality` is its file's. After a portable
    search, `unrounded` is the float network that it was made from."""

    search: Search
    made: Result
    unrounded: Result | None = None

    def save_pretrained(self, folder: str | Path) -> None:
        """A config states widths and no bits, so the folder holds the cut in float."""
        (self.unrounded or self.made).save_pretrained(folder)

    @property
    def tried(self) -> tuple[Candidate, ...]:
        return self.search.tried

    @property
    def cut(self) -> PruningReport | None:
        return self.made.cut if isinstance(self.made, Pruned | Quantized) else None

    def _details(self) -> dict[str, Any]:
        return self.made._details() | {"search": self.search.to_json()}

    def _describe(self) -> str:
        return self.search.summary

    @property
    def _search(self) -> Search:
        return self.search

    def _html(self, *, whole_page: bool) -> str:
        return describe_result(
            self.quality, self.made._describe(), self.search, whole_page=whole_page
        )


@dataclass(frozen=True, repr=False)
class Opened(Result):
    """A saved result, read again. `details` are what its recipe says of how it was made."""

    details: dict[str, Any]

    @property
    def task_name(self) -> str | None:
        return self.details.get("task")

    def _details(self) -> dict[str, Any]:
        quantized = quantized_parts(self.model)
        return self.details | ({} if quantized else super()._details())

    def _html(self, *, whole_page: bool) -> str:
        search = Search.from_json(self.details["search"]) if "search" in self.details else None
        return describe_result(self.quality, self._describe(), search, whole_page=whole_page)

    def _describe(self) -> str:
        steps = [step for key, step in _STEPS.items() if key in self.details]
        if quantized_parts(self.model):
            return f"A saved network, {' and '.join(steps)}"
        name, params = type(self.model).__name__, count_parameters(self.model)
        return ", ".join([f"A saved {name}", *steps, f"with {params:,} parameters"])


@plain_torch()
def open_result(folder: str | Path, model: nn.Module | None = None) -> Opened:
    """A saved result, to save, export or quantize again. `model` is as for `load`."""
    network, path = load(folder, model), Path(folder) / RECIPE_FILE
    recipe = read_json(path)
    with reading(path):
        signature, origin = Signature.from_json(recipe["inputs"]), Origin.from_json(recipe)
        quality = Comparison.from_json(recipe["quality"]) if recipe.get("quality") else None
    rewritten = {"format", "inputs", "quality", *Origin().to_json()}
    details = {key: recipe[key] for key in recipe if key not in rewritten}
    return Opened(network, signature, origin, details, quality=quality)


def is_settled(task: Task) -> bool:
    """Whether later stages keep it. Only `outputs` by default is open to what new labels show."""
    return task.stated or not isinstance(task, Outputs)


def float_module(source: object) -> nn.Module:
    """The module of a result, or the module itself."""
    model = source.model if isinstance(source, Result) else source
    if isinstance(model, nn.Module) and quantized_parts(model):
        raise InputError("This network is quantized already. Prune first, and quantize last.")
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    return model


def _provenance(cut: PruningReport | None, task: Task | None) -> dict[str, Any]:
    details: dict[str, Any] = {}
    if task and type(task) in TASKS.values() and is_settled(task):
        details["task"] = task.name
    if cut:
        details["edits"] = cut.edits
        details["pruning"] = {
            "budget": asdict(cut.budget),
            "channels": cut.channels,
            "scorer": cut.scorer,
            "kept": {layer.layer: layer.kept for layer in cut.layers},
            "kept_of": "the network that was given to prune, which may have been cut before",
            "pinned": [asdict(pin) for pin in cut.pins],
        }
    return details
