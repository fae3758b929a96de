"""Model file formats, one file each."""
