"""The task, batches, the one training loop, ranks and files."""
