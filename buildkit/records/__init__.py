"""The files in which buildkit records its work: lock files, reports and bills of materials."""
