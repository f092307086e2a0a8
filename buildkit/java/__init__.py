"""Build, repair and test jars that hold native libraries."""
