"""Texts and pairs of texts, as the inputs of a model with a tokenizer."""
