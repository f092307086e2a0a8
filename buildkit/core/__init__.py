"""What every other layer needs: errors, the cache, child processes, downloads."""
