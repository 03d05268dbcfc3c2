"""Data sets. Images are the demo, torchvision's, folders and arrays, and `text` has the rest."""

from gnnprune.data.images import ImageBatches, Preprocessing
from gnnprune.data.sources import canonical_name, open_dataset
from gnnprune.data.splits import Dataset, Split

__all__ = ["Dataset", "ImageBatches", "Preprocessing", "Split", "canonical_name", "open_dataset"]
