//! The guest's only way out: the forward proxy, its resolver and its logs.
