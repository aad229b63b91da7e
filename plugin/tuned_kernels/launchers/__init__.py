"""From a key and a config to launches: no tuning, no autograd and no checks of the arguments."""
