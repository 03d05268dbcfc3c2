"""What a quantized network is: its layers, grids and quantizers, and the module."""
