"""The parts of the layer profile."""
