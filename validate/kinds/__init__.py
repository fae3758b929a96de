"""The kinds of output: how two answers of each kind are lined up, and what is counted of them.

`layout` recognises the kinds. The same counts are taken of a candidate and of a simulated FP16
model, and `checks` holds one against the other.
"""
