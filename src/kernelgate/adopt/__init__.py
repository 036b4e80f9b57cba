"""`kernelgate init`: gives an existing extension the pipeline."""
