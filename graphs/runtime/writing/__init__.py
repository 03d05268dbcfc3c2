"""From a module to an ONNX model that runs well."""
