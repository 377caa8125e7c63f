"""The images in a body, from their parts to their bytes."""
