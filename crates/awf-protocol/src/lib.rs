//! The frames and messages between a run and its supervisor.
