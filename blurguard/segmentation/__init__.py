"""Head masks from face boxes, person masks from segmentation, and blending through a mask."""
