"""The built-in patches. Those of `layers` swap a layer, and those of `arguments` teach a framework our flags."""
