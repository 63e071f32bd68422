//! The test world, its mock hosts and the lab host.
