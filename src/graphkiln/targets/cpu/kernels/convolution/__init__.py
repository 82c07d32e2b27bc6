"""Convolution and pooling, with the channels innermost."""
