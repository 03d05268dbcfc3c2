"""Data sets. Images are the demo, torchvision's, folders and arrays, and `text` has the rest."""
