import pytest

from mlbase.errors import InputError
from quant.bits.sensitivity import LayerTrials, Outcome, Sensitivities
from quant.bits.sensitivity_files import read_sensitivities, write_sensitivities

FOUND = Sensitivities(
    8,
    Outcome(91.5, 0.25),
    (
        LayerTrials("0.1", 2304, 2_359_296, {4: Outcome(90.25, 0.375)}),
        LayerTrials("=fc", 640, 640, {4: Outcome(91.0, 1.5e-05)}),
    ),
)
PLAIN = """\
base precision,replaced layer,accuracy,loss,Parameters Size [Elements],MACs
8,-,91.5,0.25,-,-
8,0.1,90.25,0.375,2304,2359296
8,=fc,91,1.5e-05,640,640
"""
FORMS = {
    "plain": PLAIN.encode(),
    "byte-order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16 with tabs": PLAIN.replace(",", "\t").encode("utf-16"),
    "decimal commas": PLAIN.replace(",", ";").replace(".", ",").replace("2304", "2.304").encode(),
    "thousands": PLAIN.replace("2359296", '"2,359,296"').replace("640,", "640.00,").encode(),
    "title, blanks and a note": f"Trial 3\n\n{PLAIN},,,,,\n\nchecked twice\n".encode(),
    "letter case": PLAIN.replace("accuracy,loss", " Accuracy ,LOSS").encode(),
    "an index column": "".join(
        f"{i or ''},{x}\n" for i, x in enumerate(PLAIN.splitlines())
    ).encode(),
    "baseline sorted last": "\n".join(PLAIN.splitlines()[i] for i in (0, 2, 3, 1)).encode(),
}


def test_written_files_are_read_back_and_run_no_formula(tmp_path):
    [path] = write_sensitivities(tmp_path, FOUND)
    assert ",'=fc," in path.read_text()
    assert read_sensitivities([path]) == FOUND


@pytest.mark.parametrize("form", FORMS)
def test_a_file_that_went_through_a_spreadsheet_says_the_same(form, tmp_path):
    (tmp_path / "table.csv").write_bytes(FORMS[form])
    assert read_sensitivities([tmp_path / "table.csv"], (8, 4)) == FOUND


def test_the_precision_may_stand_in_the_name_and_the_macs_may_be_missing(tmp_path):
    path = tmp_path / "resnet.per_layer_accuracy.A4.W2.csv"
    path.write_text(PLAIN.replace("2359296", "-"))
    found = read_sensitivities([path])
    assert (found.precisions, found.layers[0].macs) == ((8, 2), None)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("loss", "cost", "lacks 'loss'"),
        ("0.375", "#REF!", "line 3: loss must be a number, not '#REF!'"),
        ("2304", "2304.5", "a whole number"),
        ("=fc", "0.1", "no earlier row"),
        ("8,-,91.5,0.25,-,-\n", "", "the baseline"),
        ("0.375", "0,375", "line 3 has 7 cell"),
    ],
)
def test_a_damaged_file_names_the_cause(old, new, cause, tmp_path):
    (tmp_path / "4bit.csv").write_text(PLAIN.replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_sensitivities([tmp_path / "4bit.csv"])
