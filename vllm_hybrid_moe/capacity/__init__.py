"""Will a model fit a machine, where will it sit, and how fast will it be."""
