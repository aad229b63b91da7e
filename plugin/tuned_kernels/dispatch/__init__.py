"""What every op does between its arguments and its kernel: the guard, the route and the fallback."""
