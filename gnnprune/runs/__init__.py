"""Run folders: making, resuming and replaying them."""
