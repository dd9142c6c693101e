"""distckpt inside other training frameworks. Each module needs the extra of its name."""
