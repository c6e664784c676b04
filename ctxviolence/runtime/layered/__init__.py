"""Inference for a 3D convolutional network in float32, layer by layer, with numba kernels.

It needs under a third of the multiplications of direct convolution, and no compilation for each
input shape. Winograd's transforms amplify rounding errors, so it does not suit 16-bit floats.
"""
