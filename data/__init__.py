"""Files that the installed tool needs."""
