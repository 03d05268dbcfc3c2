"""Files that we write, and files that people write."""
