"""The hybrid layer inside other frameworks."""
