//! Process 1 of every guest.
