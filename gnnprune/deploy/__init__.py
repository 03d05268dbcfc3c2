"""The folder that the user's own loader opens."""
