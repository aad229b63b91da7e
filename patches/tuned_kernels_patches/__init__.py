"""The built-in patches.

Those of `layers` swap a layer, those of `arguments` teach a framework our flags, and those of `workers` turn the plugin
on in the processes that a job starts.
"""
