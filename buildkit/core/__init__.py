"""What every other package needs: errors, files, the cache, TOML and child processes."""
