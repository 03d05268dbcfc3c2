"""From what a user names or holds to a module and its batches."""
