"""The training set of the bundled scorers: small trained networks, and real cuts of them."""
