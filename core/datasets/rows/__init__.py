"""Files of rows, read as a stream: CSV, TSV, JSON Lines and Parquet."""
