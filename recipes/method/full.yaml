name: full
vision: frozen
