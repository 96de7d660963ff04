"""These modules are the algorithms among which `embedding_dense_backward` chooses."""
