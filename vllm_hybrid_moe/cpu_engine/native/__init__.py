"""The ops of a model around its experts, on the CPU: run at once, or recorded and replayed."""
