"""Download from the network with the settings of pip, conda and git."""
