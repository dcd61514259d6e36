"""Processing many files: input discovery, output naming and the batch runner."""
