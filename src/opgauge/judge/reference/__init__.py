"""What a right kernel does on a case: the baseline's behaviour and the oracle's values."""
