"""Finding Python branches on sizes or values, which a trace would record one side of."""
