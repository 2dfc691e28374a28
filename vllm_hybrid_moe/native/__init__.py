"""The Python side of cpu_ext. Every call that can block or take long releases the GIL."""
