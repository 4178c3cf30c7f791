"""The compiled arithmetic and register decoding. Private: it knows no sockets, files or config."""
