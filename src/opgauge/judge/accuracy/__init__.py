"""How far a tensor may be from the oracle, and how far it is."""
