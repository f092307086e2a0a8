"""All that the audit knows of Java: class paths, JavaCPP and ND4J."""
