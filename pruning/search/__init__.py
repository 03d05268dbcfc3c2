"""From scores and a budget to the widths and branches that stay."""

# Defining a kind of budget registers it.
from pruning.search import budget_kinds  # noqa: F401
