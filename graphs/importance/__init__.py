"""What the weights and the calibration sample show about each channel set."""
