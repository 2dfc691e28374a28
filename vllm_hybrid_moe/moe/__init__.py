"""The hybrid layer, its reference, and the devices that run it."""
