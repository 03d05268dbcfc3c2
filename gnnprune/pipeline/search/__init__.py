"""The search for the cheapest file within an allowed loss of quality."""
