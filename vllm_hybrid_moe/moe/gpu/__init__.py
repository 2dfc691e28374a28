"""A device that holds some bases, and works on each layer at the same time as the pool."""
