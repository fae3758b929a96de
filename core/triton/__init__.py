"""Triton's own formats and rules: configs, the wire protocol, releases and backends."""
