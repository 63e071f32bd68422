//! Hosts, rules and verdicts, without I/O.
