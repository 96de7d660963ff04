"""Worker processes and their supervision. Only `launcher` and `worker` import torch."""
