"""Make builds faster: reuse, ccache, distcc and a recipe's tuning, and report their timing."""
