"""Per-face features: DINOv2 context tokens, face embeddings, and color descriptors."""
