"""Read facts from ELF files, and from the wheels and jars that hold them. The audit judges."""
