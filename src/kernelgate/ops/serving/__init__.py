"""Plugins that put our kernels into inference servers, on the weights that the server has loaded."""
