"""The parts of the tuned decoder, each described to a graph."""
