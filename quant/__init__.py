"""The quantizer, per-layer sensitivities and the integer program that gives each layer its bits."""
