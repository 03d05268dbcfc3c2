"""Writing, opening, checking and timing files. Nothing else imports ONNX Runtime."""
