"""The kinds of edit, one folder for each method."""
