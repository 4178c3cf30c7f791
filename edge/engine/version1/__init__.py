"""Reads the checkpoints and recordings of format version 1, which hold raw images of C memory."""
