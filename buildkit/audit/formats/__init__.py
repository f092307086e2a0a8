"""A report as text for people, and as SARIF for code scanners."""
