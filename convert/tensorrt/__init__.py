"""`convert trt`: compiling a TorchScript model into a TensorRT engine."""
