"""The chat page, which also shows the state of the mesh."""
