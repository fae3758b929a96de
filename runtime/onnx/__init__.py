"""ONNX files: reading, running and rewriting their graphs. Nothing here imports torch."""
