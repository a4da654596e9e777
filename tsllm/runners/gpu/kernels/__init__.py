"""The Triton kernels, each beside the function that sizes and launches it.

A launch depends on the shapes of its tensors and never on their contents, so a graph can replay it. Whatever is
optional is a pointer that may be None. Sums are in float32, and in a fixed order.
"""
