"""A model as a `torch.export` program, which TensorRT, ONNX and AOTInductor all start from."""
