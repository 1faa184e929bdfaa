"""ONNX files. Importing any module here imports the onnx package, so callers do that late."""
