"""Turns an ONNX model into ranking expressions, and those into the files of an application package."""
