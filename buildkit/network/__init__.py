"""Downloads over HTTP, from conda-forge and with git, using the settings of pip, conda and git."""
