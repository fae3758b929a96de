"""Finding Python branches on sizes or values, of which a trace records only one side.

During a trace, `op_recorder` records every tensor operation and every "read": a place where Python
looks at a tensor's value or size. `statements` discards the reads that can only raise or print.
A read of the input's values always makes the trace unsafe. For reads of sizes, `size_space` lists
the shapes that the user declared, and `replay` computes what the reads would give at each shape,
without running the model. `search` drives all this: wherever a read gives a new result, it traces
the model again, and reports the branch if the two graphs differ.
"""
