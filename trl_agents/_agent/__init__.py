"""From TorchRL objects to an `Agent`. The only gradient step is here."""
