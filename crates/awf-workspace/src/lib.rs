//! The workspace as a transaction: snapshot, checks, apply and undo.
