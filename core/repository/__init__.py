"""A model repository on disk: versions, manifests, stored results and atomic writes."""
