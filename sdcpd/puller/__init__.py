"""The process that downloads a model into the store, and converts it if need be."""
