"""Files of ours that are known by their form: TensorBoard's events, which grow, and what was
written before there were stamps. Each pattern is one that no other program gives."""

import re
from pathlib import Path

from mlbase.io.stamps import MARK, Content, mapped

EVENTS_FILE = "events.out.tfevents.{}.gnnprune"
RUN_FILE = "gnnprune-run.json"
_EDGE_BYTES = 4096
_STARTS = (
    rb'\{\n "format": [12],\n "(network|command|batch|machine|macs|layers|bits|max_drop)": ',
    rb"chart,line,step,value\n",
    rb"base precision,replaced layer,accuracy,loss,Parameters Size \[Elements\],MACs,replaced ",
    rb"target\texperiment\tsaved path\tachieved compression\t",
    rb"layer,kind,macs,additions,multiplications,",
    rb"<!doctype html>.{,200}<title>([^<]*:|A result of) gnnprune</title>",
    rb'<\?xml .{,500}attr\.name="pinned".{,200}attr\.name="order"',
    rb'"""Measure layer costs, and check a finished ONNX file, on the machine that will run it\.',
    rb"PK\x03\x04.{26}timed_0\.npy",
)
_START = re.compile(b"|".join(_STARTS), re.DOTALL)
_TRACE_END = re.compile(rb'"traceName": "[^"]*\.partial-[^"]*" ?\}\s*$')
_PRETRAINED = ("config.json", "generation_config.json", "model.safetensors")


def has_our_form(path: Path) -> bool:
    if re.fullmatch(EVENTS_FILE.replace(".", r"\.").format(r"\d+"), path.name):
        return True
    # What transformers wrote for us looks like any other model, but for where it lies.
    if path.parent.name == "pretrained" and path.name in _PRETRAINED:
        return _is_unstamped(path.parent.parent.parent / RUN_FILE)
    # An ONNX file's large weights are bare bytes.
    if path.suffix == ".data" and _is_unstamped(model := path.with_suffix("")):
        with mapped(model) as content:
            return content.find(path.name.encode()) >= 0
    return _is_unstamped(path)


def _is_unstamped(path: Path) -> bool:
    if not path.is_file():
        return False
    with mapped(path) as content:
        start, end = content[:_EDGE_BYTES], content[-_EDGE_BYTES:]
        is_like_ours = _START.match(start) or _TRACE_END.search(end) or _is_export(content)
        # With a stamp that no longer fits, it is a file that someone has changed.
        return bool(is_like_ours) and content.find(MARK) < 0


def _is_export(content: Content) -> bool:
    """Format 2 has our metadata. Format 1 has our wrapper's name for the first input, and lacks
    the notes that torch's exporter leaves on every node."""
    if content[2:11] != b"\x12\x07pytorch":
        return False
    if content.find(b"\x0a\x0afixed_axes\x12") >= 0:
        return True
    wrapped = content.find(b"pkg.torch.onnx.original_node_name\x12\x09tensors_0") >= 0
    return wrapped and content.find(b"pkg.torch.onnx.fx_node") < 0
