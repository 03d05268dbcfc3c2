"""From scores and a budget to the widths and branches that stay."""
