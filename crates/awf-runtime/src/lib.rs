//! The places where a guest can run, and the keeper that sets them up.
