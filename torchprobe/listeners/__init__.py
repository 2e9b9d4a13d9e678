"""The built-in listeners. None knows another, or any framework."""
