"""The weight formats of a pack, one class each."""
