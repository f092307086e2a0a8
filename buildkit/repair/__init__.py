"""Fix a wheel or a jar without a rebuild: bundled libraries, rpaths and tags."""
