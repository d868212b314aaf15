"""The public calls, and the objects that users hold. An attribute named `inner` is never public."""
