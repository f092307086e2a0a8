"""What is built: finding it, reading what it says of itself, and copying and patching it."""
