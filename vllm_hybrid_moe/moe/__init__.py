"""The split layer, its reference, and the devices that run it."""
