"""Retraining a cut network, with the original as its teacher."""
