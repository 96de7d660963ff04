"""Records a model's operators as cases. Importing this package does not import torch; its modules do."""
