//! The change stream, and the code that reads one from an overlay's upper layer.
