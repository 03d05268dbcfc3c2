"""Capturing a network, running its operators, coupling its channels, and its PyG graph."""
