"""The numbers that describe channel sets to the GNN."""
