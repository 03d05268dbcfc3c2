"""Text: its files and columns, its tokens, and padded batches of them."""
