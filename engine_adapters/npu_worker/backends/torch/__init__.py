"""The torch back end: transformers' own model code, with its attention replaced by ours over a paged cache."""
