"""Models in process. Nothing here is public; see `triton_parity.validate` for `Runner`."""
