"""Stock `transformers` models: building one from its config, and the cuts that a config states."""
