"""The stages and their order. The API and the commands both call these."""
