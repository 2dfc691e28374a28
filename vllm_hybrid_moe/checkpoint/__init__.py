"""The files that models come in, and the ways that they encode a weight."""
